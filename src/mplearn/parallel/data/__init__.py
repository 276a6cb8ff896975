"""Data parallelism and ZeRO. Read `ddp.py` and `bucket.py`, then `zero1.py` to `zero3.py`."""

from .ddp import DataParallel
from .optimizer import ShardedOptimizer

__all__ = ["DataParallel", "ShardedOptimizer"]
