"""Which tokens belong to which rank, and moving between the whole sequence and its shards.

Under a causal mask a late token has more keys than an early one, so contiguous shards leave the
last rank most of the work. *Zigzag* cuts the sequence into 2n chunks and gives rank r an early one
and a late one, r and 2n − 1 − r. For 12 tokens on 3 ranks:

    contiguous   0 0 0 0 1 1 1 1 2 2 2 2
    zigzag       0 0 1 1 2 2 2 2 1 1 0 0
"""

from itertools import accumulate

import torch
from torch import Tensor

from ..collectives import _Gather, split_to_group
from ..communication import sizes_by_rank
from ..shards import Group, rank_and_size, shard_sizes


def sequence_indices(length: int, rank: int, ranks: int, zigzag: bool = False) -> Tensor:
    """The positions of a rank's tokens in the whole sequence, in rising order."""
    if not 0 <= rank < ranks:
        raise ValueError(f"There is no rank {rank} among {ranks}. Pass the rank within its group.")
    chunks = SequenceLayout(shard_sizes(length, ranks), zigzag).chunks[rank]
    return torch.cat([torch.arange(chunk.start, chunk.stop) for chunk in chunks])


def split_sequence(x: Tensor, dim: int = 1, group: Group = None, *, zigzag: bool = False) -> Tensor:
    """Keep this rank's tokens of a replicated tensor: activations, positions, labels or a mask."""
    layout = SequenceLayout(shard_sizes(x.size(dim), rank_and_size(group)[1]), zigzag)
    return split_to_group(layout.in_rank_order(x, dim), dim, group)


def gather_sequence(
    x: Tensor, dim: int = 1, group: Group = None, *, length: int | None = None, zigzag: bool = False
) -> Tensor:
    """Gather the ranks' tokens in their natural order, for work that is the same on every rank.

    `length` is the whole sequence's. Without it the ranks first exchange their sizes.
    """
    layout = SequenceLayout(sizes_by_rank(x, dim, length, group, "length"), zigzag)
    return layout.in_natural_order(_Gather.apply(x, dim, layout.sizes, group), dim)


class SequenceLayout:
    """Where each rank's tokens lie, if rank r has `sizes[r]` of them."""

    def __init__(self, sizes: list[int], zigzag: bool) -> None:
        self.sizes, self.length, self.zigzag = sizes, sum(sizes), zigzag
        # Halving each shard, rather than cutting 2n chunks, keeps the shards' sizes within one.
        early = [size - size // 2 for size in sizes] if zigzag else sizes
        late = [size - taken for size, taken in zip(sizes, early)]
        self.chunks = [[range(end - size, end)] for size, end in zip(early, accumulate(early))]
        if zigzag:
            for chunks, size, from_end in zip(self.chunks, late, accumulate(late)):
                chunks.append(range(self.length - from_end, self.length - from_end + size))

    def take(self, whole: Tensor, dim: int, rank: int) -> Tensor:
        """A copy of one rank's tokens."""
        parts = [whole.narrow(dim, chunk.start, len(chunk)) for chunk in self.chunks[rank]]
        return torch.cat(parts, dim)

    def in_rank_order(self, whole: Tensor, dim: int) -> Tensor:
        """The whole sequence, with one rank's tokens after another's."""
        if not self.zigzag:
            return whole
        early, late = zip(*self.chunks)
        parts = whole.split([len(chunk) for chunk in early + late[::-1]], dim)
        by_rank = [part for rank in range(len(early)) for part in (parts[rank], parts[-1 - rank])]
        return torch.cat(by_rank, dim)

    def in_natural_order(self, joined: Tensor, dim: int) -> Tensor:
        """The inverse of `in_rank_order`."""
        if not self.zigzag:
            return joined
        parts = joined.split([len(chunk) for chunks in self.chunks for chunk in chunks], dim)
        early, late = parts[0::2], parts[1::2]
        return torch.cat(early + late[::-1], dim)
