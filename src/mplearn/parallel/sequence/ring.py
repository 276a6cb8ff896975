"""Ring attention (Liu et al. 2023, arXiv 2310.01889).

The queries stay where they are, and the blocks of keys and values go round the ranks. A rank
attends to each block as it passes, and merges the result into what it has so far.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..shards import Group, rank_and_size
from .attention import (
    TOKENS,
    checked_inputs,
    checked_mask,
    whole_attention,
    with_causal,
    with_dense_rows,
)
from .fused_kernels import fastest_kernel
from .kernels import Block, BlockKernel
from .merging import merge_blocks
from .relay import Relay
from .splitting import Pieces, find_pieces


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    group: Group = None,
    *,
    length: int | None = None,
    causal: bool = False,
    zigzag: bool = False,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    kernel: BlockKernel | None = None,
) -> Tensor:
    """Attention over the whole sequence, for this rank's queries.

    The inputs and the result are [batch, heads, this rank's tokens, head width]. `key` and `value`
    may have fewer heads. `length` and `mask` (True where a query may attend) are the whole
    sequence's. Without `length` the ranks first exchange their sizes. `kernel` attends to one block,
    and defaults to the fastest that can.
    """
    query, key, value = checked_inputs(query, key, value, dropout)
    rank, ranks = rank_and_size(group)
    pieces = find_pieces(query, TOKENS, length, zigzag, group)
    mask = checked_mask(mask, query.size(0), pieces.length)
    if ranks == 1 and kernel is None:
        return whole_attention(query, key, value, causal, mask, dropout, scale)
    scale = query.size(-1) ** -0.5 if scale is None else scale
    kernel = _checked_kernel(kernel, Block(query, key, value, causal, mask, scale, dropout))
    ring = _Ring(group, rank, ranks, pieces, causal, scale, dropout, kernel)
    return _RingAttention.apply(query, key, value, mask, ring)


def _checked_kernel(kernel: BlockKernel | None, sample: Block) -> BlockKernel:
    if kernel is None:
        return fastest_kernel(sample)
    if not isinstance(kernel, BlockKernel):
        raise ValueError(f"kernel must be a BlockKernel, such as ReadableKernel(), not {kernel!r}.")
    if sample.query.numel() and (reason := kernel.why_not(sample)):
        raise ValueError(
            f"{type(kernel).__name__} cannot run this attention: {reason}. Leave `kernel` out to "
            "get the fastest one that can."
        )
    return kernel


def visible_part(pieces: Pieces, rank: int, owner: int, causal: bool) -> tuple[slice, slice]:
    """Which of `rank`'s queries need which of `owner`'s keys. The causal mask hides the rest."""
    everything, nothing = slice(None), slice(0)
    if not causal or owner == rank:
        return everything, everything
    if not pieces.zigzag:
        return (everything, everything) if owner < rank else (nothing, nothing)
    # A lower rank's two chunks lie on either side of both of a higher rank's.
    if owner < rank:
        return everything, slice(len(pieces.chunks[owner][0]))
    return slice(len(pieces.chunks[rank][0]), None), everything


@dataclass(frozen=True)
class _Ring:
    """All about one call that is not a tensor."""

    group: Group
    rank: int
    ranks: int
    pieces: Pieces
    causal: bool
    scale: float
    dropout: float
    kernel: BlockKernel

    def relay_of(self, key: Tensor, value: Tensor) -> Relay:
        relay = Relay(key, key.dtype, self.pieces.sizes, self.rank, self.group)
        relay.block[0], relay.block[1] = key, value
        return relay

    def block(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, owner: int
    ) -> tuple[Block | None, slice, slice]:
        """The work on `owner`'s keys, if there is any, and the queries and keys that it covers."""
        queries, keys = visible_part(self.pieces, self.rank, owner, self.causal)
        query, key, value = query[:, :, queries], key[:, :, keys], value[:, :, keys]
        if not query.numel() or not key.numel():
            return None, queries, keys
        diagonal = self.causal and owner == self.rank
        if mask is not None:
            mask = self._part_of(mask, owner)[:, :, queries, keys]
            mask = with_causal(mask, key.size(TOKENS)) if diagonal else mask
        return Block(query, key, value, diagonal, mask, self.scale, self.dropout), queries, keys

    def _part_of(self, mask: Tensor, owner: int) -> Tensor:
        """This rank's rows and `owner`'s columns, without a copy of whole rows on the way."""
        whole = mask.expand(-1, -1, self.pieces.length, self.pieces.length)
        strips = [whole.narrow(2, rows.start, len(rows)) for rows in self.pieces.chunks[self.rank]]
        return torch.cat([self.pieces.take(strip, 3, owner) for strip in strips], 2)


class _RingAttention(torch.autograd.Function):
    """Forward: keys and values go round the ring. Backward: they go round again, with their gradients.

    Every rank's queries used every block, so each adds its term to a block's gradient as it passes.
    Only this rank's own tensors are saved, and one number for each query.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, ring: _Ring
    ) -> Tensor:
        out = torch.zeros_like(query, dtype=torch.promote_types(query.dtype, torch.float32))
        log_sum = out.new_full(query.shape[:-1], -torch.inf)
        ctx.ring, ctx.replays = ring, {}

        def attend(key: Tensor, value: Tensor, owner: int) -> None:
            block, rows, _ = ring.block(query, key, value, mask, owner)
            if block is not None:
                block_out, block_log_sum, ctx.replays[owner] = ring.kernel.forward(block)
                out[:, :, rows], log_sum[:, :, rows] = merge_blocks(
                    out[:, :, rows], log_sum[:, :, rows], block_out, block_log_sum
                )

        blocks = ring.relay_of(key, value)
        with _without_autocast(query):
            for step in range(ring.ranks):
                more = step < ring.ranks - 1
                if more:
                    blocks.start()
                attend(blocks.block[0], blocks.block[1], owner=(ring.rank - step) % ring.ranks)
                if more:
                    blocks.finish()

        result = out.to(query.dtype)
        # A query with no key has weights exp(−∞ − log_sum). Any finite log_sum makes them zero.
        log_sum.masked_fill_(log_sum.isneginf(), 0)
        ctx.save_for_backward(query, key, value, mask, result, log_sum)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, mask, out, log_sum = ctx.saved_tensors
        ring, grad = ctx.ring, with_dense_rows(grad)
        grad_query = torch.zeros_like(query, dtype=log_sum.dtype)
        blocks = ring.relay_of(key, value)
        # A block's gradient starts on the rank after its owner, so that n − 1 hops bring it home.
        sums = Relay(key, log_sum.dtype, ring.pieces.sizes, ring.rank - 1, ring.group)
        sums.block.zero_()

        def add_terms(key: Tensor, value: Tensor, owner: int, sum_in_flight: bool) -> None:
            block, rows, columns = ring.block(query, key, value, mask, owner)
            if block is not None:
                whole_rows = (x[:, :, rows] for x in (grad, out, log_sum))
                terms = ring.kernel.backward(block, *whole_rows, ctx.replays[owner])
            if sum_in_flight:
                sums.finish()
            if block is not None:
                grad_query[:, :, rows].add_(terms[0])
                sums.block[0, :, :, columns].add_(terms[1])
                sums.block[1, :, :, columns].add_(terms[2])

        with _without_autocast(query):
            if ring.ranks > 1:
                blocks.start()
            for step in range(1, ring.ranks):
                blocks.finish()
                if step < ring.ranks - 1:
                    blocks.start()
                owner = (ring.rank - step) % ring.ranks
                add_terms(blocks.block[0], blocks.block[1], owner, sum_in_flight=step > 1)
                sums.start()
            add_terms(key, value, ring.rank, sum_in_flight=ring.ranks > 1)

        grad_key, grad_value = sums.block.to(key.dtype)
        return grad_query.to(query.dtype), grad_key, grad_value, None, None


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Autocast would turn a kernel's float32 products back into 16-bit ones."""
    return contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
