"""Figures and widgets that any run can use. They draw data that others have computed."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
