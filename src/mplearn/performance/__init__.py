"""Meters of compute and memory, hardware figures, and the timelines predicted from the two."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
