"""One transformer on one device, which is the reference, and the means to make it parallel."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
