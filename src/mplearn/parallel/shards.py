"""Which shard of a tensor belongs to which rank."""

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None  # None is the default group: every rank
IGNORE_INDEX = -100  # the target that torch's cross-entropy leaves out, such as padding


def rank_and_size(group: Group) -> tuple[int, int]:
    """This rank's number within the group, and the group's size."""
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError(f"Rank {dist.get_rank()} is not in this group. Only members may use it.")
    return rank, dist.get_world_size(group)


def shard_sizes(size: int, parts: int) -> list[int]:
    """Split `size` as `tensor_split` does: 10 over 4 is [3, 3, 2, 2]. Nothing is dropped."""
    if parts < 1 or size < 0:
        raise ValueError(f"Cannot split {size} into {parts} parts.")
    base, extra = divmod(size, parts)
    return [base + 1] * extra + [base] * (parts - extra)


def shard_range(size: int, group: Group = None) -> range:
    """Which of `size` entries are this rank's."""
    rank, ranks = rank_and_size(group)
    sizes = shard_sizes(size, ranks)
    return range(sum(sizes[:rank]), sum(sizes[: rank + 1]))


def take_shard(whole: Tensor, dim: int, group: Group = None) -> Tensor:
    """This rank's shard of `whole`, as a copy: a view would keep all of `whole` in memory."""
    mine = shard_range(whole.size(dim), group)
    return whole.narrow(dim, mine.start, len(mine)).clone(memory_format=torch.contiguous_format)


def ranks_of(group: Group) -> tuple[int, ...]:
    """The members' global ranks."""
    return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
