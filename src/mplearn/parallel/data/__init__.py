"""Data parallelism, and ZeRO, which shares out what its replicas would each hold in full."""

from .optimizer import ShardedOptimizer
from .wrapper import DataParallel

__all__ = ["DataParallel", "ShardedOptimizer"]
