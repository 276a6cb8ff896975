"""torch's collectives as plain functions of a tensor: any dimension, uneven pieces, no gradients."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from .shards import Group, rank_and_size, shard_sizes


def sum_over_ranks(term: Tensor, group: Group) -> Tensor:
    """All-reduce. It works in place, so on a copy: others may still need `term`."""
    total = term.clone(memory_format=torch.contiguous_format)
    if rank_and_size(group)[1] > 1:
        dist.all_reduce(total, group=group)
    return total


def all_gather_dim(piece: Tensor, dim: int, sizes: list[int], group: Group) -> Tensor:
    """All-gather along `dim`, where rank r's piece has `sizes[r]` entries."""
    return start_all_gather_dim(piece, dim, sizes, group, async_op=False)()


def reduce_scatter_dim(term: Tensor, dim: int, sizes: list[int], group: Group) -> Tensor:
    """Reduce-scatter along `dim`: rank r gets `sizes[r]` entries of the sum."""
    return start_reduce_scatter_dim(term, dim, sizes, group, async_op=False)()


def start_all_gather_dim(
    piece: Tensor, dim: int, sizes: list[int], group: Group, async_op: bool = True
) -> Callable[[], Tensor]:
    """Start `all_gather_dim`. Call the result, once, to wait for the whole tensor."""
    if len(sizes) == 1:
        return piece.clone
    padded = _pad(piece, dim, max(sizes))  # gloo only gathers pieces of one size
    pieces = [torch.empty_like(padded) for _ in sizes]
    work = dist.all_gather(pieces, padded, group=group, async_op=async_op)

    def finish() -> Tensor:
        if async_op:
            work.wait()
        return torch.cat([piece.narrow(dim, 0, size) for piece, size in zip(pieces, sizes)], dim)

    return finish


def start_reduce_scatter_dim(
    term: Tensor, dim: int, sizes: list[int], group: Group, async_op: bool = True
) -> Callable[[], Tensor]:
    """Start `reduce_scatter_dim`. Call the result, once, to wait for this rank's piece."""
    if len(sizes) == 1:
        return term.clone
    pieces = [_pad(piece, dim, max(sizes)) for piece in term.split(sizes, dim)]
    total = torch.empty_like(pieces[0])
    work = dist.reduce_scatter(total, pieces, group=group, async_op=async_op)

    def finish() -> Tensor:
        if async_op:
            work.wait()
        return total.narrow(dim, 0, sizes[dist.get_rank(group)]).contiguous()

    return finish


def sizes_by_rank(piece: Tensor, dim: int, size: int | None, group: Group) -> list[int]:
    """Every rank's size along `dim`: worked out from the whole `size`, or else asked for."""
    rank, ranks = rank_and_size(group)
    if size is None:
        mine = torch.tensor([piece.size(dim)], device=piece.device)
        return all_gather_dim(mine, 0, [1] * ranks, group).tolist()
    sizes = shard_sizes(size, ranks)
    if piece.size(dim) != sizes[rank]:
        raise ValueError(
            f"size={size} over {ranks} ranks gives rank {rank} a piece of {sizes[rank]} along "
            f"dimension {dim}, but its piece has {piece.size(dim)}. Pass the whole tensor's size."
        )
    return sizes


def _pad(piece: Tensor, dim: int, size: int) -> Tensor:
    if piece.size(dim) == size:
        return piece.contiguous()
    shape = list(piece.shape)
    shape[dim] = size
    padded = piece.new_zeros(shape)
    padded.narrow(dim, 0, piece.size(dim)).copy_(piece)
    return padded
