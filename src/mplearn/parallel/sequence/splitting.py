"""Which tokens belong to which rank, and moving between the whole sequence and its pieces.

Under a causal mask a late token has more keys than an early one, so contiguous pieces leave the
last rank most of the work. *Zigzag* cuts the sequence into 2n chunks and gives rank r an early one
and a late one, r and 2n − 1 − r. For 12 tokens on 3 ranks:

    contiguous   0 0 0 0 1 1 1 1 2 2 2 2
    zigzag       0 0 1 1 2 2 2 2 1 1 0 0
"""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..communication import all_gather_dim, sizes_by_rank
from ..shards import Group, rank_and_size, shard_sizes


def sequence_indices(length: int, rank: int, ranks: int, zigzag: bool = False) -> Tensor:
    """The positions of a rank's tokens in the whole sequence, in rising order."""
    if not 0 <= rank < ranks:
        raise ValueError(f"There is no rank {rank} among {ranks}. Pass the rank within its group.")
    chunks = Pieces(shard_sizes(length, ranks), zigzag).chunks[rank]
    return torch.cat([torch.arange(chunk.start, chunk.stop) for chunk in chunks])


def split_sequence(x: Tensor, dim: int = 1, group: Group = None, *, zigzag: bool = False) -> Tensor:
    """Keep this rank's tokens of a replicated tensor: activations, positions, labels or a mask."""
    sizes = shard_sizes(x.size(dim), rank_and_size(group)[1])
    return _SplitSequence.apply(x, dim, Pieces(sizes, zigzag), group)


def gather_sequence(
    x: Tensor, dim: int = 1, group: Group = None, *, length: int | None = None, zigzag: bool = False
) -> Tensor:
    """Join the ranks' tokens in their natural order, for work that is the same on every rank.

    `length` is the whole sequence's. Without it the ranks first exchange their sizes.
    """
    return _GatherSequence.apply(x, dim, find_pieces(x, dim, length, zigzag, group), group)


class Pieces:
    """Where each rank's tokens lie, if rank r has `sizes[r]` of them."""

    def __init__(self, sizes: list[int], zigzag: bool) -> None:
        self.sizes, self.length, self.zigzag = sizes, sum(sizes), zigzag
        # Halving each rank's share, rather than cutting 2n chunks, keeps the shares within one.
        early = [size - size // 2 for size in sizes] if zigzag else sizes
        late = [size - taken for size, taken in zip(sizes, early)]
        self.chunks = [[range(end - size, end)] for size, end in zip(early, accumulate(early))]
        if zigzag:
            for chunks, size, from_end in zip(self.chunks, late, accumulate(late)):
                chunks.append(range(self.length - from_end, self.length - from_end + size))

    def take(self, whole: Tensor, dim: int, *ranks: int) -> Tensor:
        """A copy of these ranks' tokens, one rank's after another's."""
        chunks = [chunk for rank in ranks for chunk in self.chunks[rank]]
        return torch.cat([whole.narrow(dim, chunk.start, len(chunk)) for chunk in chunks], dim)

    def in_rank_order(self, whole: Tensor, dim: int) -> Tensor:
        return self.take(whole, dim, *range(len(self.sizes))) if self.zigzag else whole

    def in_natural_order(self, joined: Tensor, dim: int) -> Tensor:
        """The inverse of `in_rank_order`."""
        if not self.zigzag:
            return joined
        parts = joined.split([len(chunk) for chunks in self.chunks for chunk in chunks], dim)
        early, late = parts[0::2], parts[1::2]
        return torch.cat(early + late[::-1], dim)


def find_pieces(piece: Tensor, dim: int, length: int | None, zigzag: bool, group: Group) -> Pieces:
    """Every rank's tokens: worked out from the whole `length`, or else asked for."""
    rank, ranks = rank_and_size(group)
    if length is None:
        sizes = sizes_by_rank(piece, dim, None, group) if ranks > 1 else [piece.size(dim)]
        return Pieces(sizes, zigzag)
    sizes = shard_sizes(length, ranks)
    if piece.size(dim) != sizes[rank]:
        raise ValueError(
            f"length={length} over {ranks} ranks gives rank {rank} {sizes[rank]} tokens, but it has "
            f"{piece.size(dim)} along dimension {dim}. Pass the whole sequence's length."
        )
    return Pieces(sizes, zigzag)


def _join(piece: Tensor, dim: int, pieces: Pieces, group: Group) -> Tensor:
    return pieces.in_natural_order(all_gather_dim(piece, dim, pieces.sizes, group), dim)


class _SplitSequence(torch.autograd.Function):
    """Forward: keep this rank's tokens. Backward: all-gather.

    Each rank learns the gradient of its own tokens, and the replicated input needs all of them.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, pieces: Pieces, group: Group) -> Tensor:
        ctx.layout = dim, pieces, group
        return pieces.take(x, dim, rank_and_size(group)[0])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _join(grad, *ctx.layout), None, None, None


class _GatherSequence(torch.autograd.Function):
    """Forward: all-gather. Backward: keep this rank's tokens.

    Every rank goes on to the same loss, so each already holds the whole gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, pieces: Pieces, group: Group) -> Tensor:
        ctx.dim, ctx.pieces, ctx.rank = dim, pieces, rank_and_size(group)[0]
        return _join(x, dim, pieces, group)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.pieces.take(grad, ctx.dim, ctx.rank), None, None, None
