"""Save a training run, resume it under any layout, and export its model. See docs/checkpoints.md."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
