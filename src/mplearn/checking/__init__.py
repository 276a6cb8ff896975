"""Compare parallel code with a one-device reference, and name the mistake."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
