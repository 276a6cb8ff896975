"""An all-reduce is a reduce-scatter and then an all-gather. These return their results."""

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mesh import divide

# torch 2.13 gave them new names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def all_gather(x: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    x = x.movedim(dim, 0).contiguous()  # the collective works along dimension 0
    whole = x.new_empty(len(x) * group.size(), *x.shape[1:])
    all_gather_single(whole, x, group=group)
    return whole.movedim(0, dim).contiguous()


def reduce_scatter(x: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    x = x.movedim(dim, 0).contiguous()
    shard = x.new_empty(divide(len(x), group.size(), "rows or tokens"), *x.shape[1:])
    reduce_scatter_single(shard, x, group=group)
    return shard.movedim(0, dim).contiguous()
