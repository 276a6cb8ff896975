"""How much memory a comparison needs. `benchmarks/compare_memory.py` measures these figures."""

import warnings

from torch import nn

from mplearn.launch.capacity import free_memory
from mplearn.wording import count, format_bytes

# In units of the model's size in float32.
_SHARDED = 12  # if the ranks together hold one copy
_PER_REPLICA = 10  # weights, gradients, DDP's buckets, and messages in flight
_PER_STEP = 18  # of an optimizer


def warn_if_short_of_memory(module: nn.Module, ranks: int, steps: int) -> None:
    """How the ranks shard the model is not known yet, so this gives a range."""
    parameters = sum(parameter.numel() for parameter in module.parameters())
    least = 4 * parameters * (_SHARDED + _PER_STEP * steps)
    most = least + 4 * parameters * (ranks - 1) * (_PER_REPLICA + _PER_STEP * steps // 2)
    if most > (free := free_memory()):
        warnings.warn(
            f"compare may run out of memory: {format_bytes(free)} is free. With {parameters:,} "
            f"parameters on {count(ranks, 'rank')} it needs about {format_bytes(least)}, or "
            f"{format_bytes(most)} if every rank has the whole model. Use fewer or narrower layers, "
            "or a smaller vocabulary.",
            RuntimeWarning,
            stacklevel=3,
        )
