"""Ulysses attention (Jacobs et al. 2023, arXiv 2309.14509).

Attention mixes tokens but never heads. So an all-to-all trades *some tokens of every head* for
*every token of some heads*, each rank runs ordinary attention, and a second one trades back.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..shards import Group, rank_and_size
from .attention import (
    HEADS,
    TOKENS,
    checked_inputs,
    checked_mask,
    whole_attention,
)
from .splitting import Pieces, find_pieces


def ulysses_attention(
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
) -> Tensor:
    """Attention over the whole sequence, for this rank's queries.

    The inputs and the result are [batch, heads, this rank's tokens, head width]. `key` and `value`
    may have fewer heads. `length` and `mask` (True where a query may attend) are the whole
    sequence's. Without `length` the ranks first exchange their sizes.
    """
    query, key, value = checked_inputs(query, key, value, dropout)
    ranks = rank_and_size(group)[1]
    if key.size(HEADS) % ranks:
        raise ValueError(
            f"Ulysses gives each rank whole heads, and {ranks} ranks cannot share "
            f"{key.size(HEADS)} key heads equally. Use a number of ranks that divides them, or "
            "ring_attention, which takes any."
        )
    pieces = find_pieces(query, TOKENS, length, zigzag, group)
    mask = checked_mask(mask, query.size(0), pieces.length)
    if ranks == 1:
        return whole_attention(query, key, value, causal, mask, dropout, scale)
    query, key, value = (_SplitByHeads.apply(x, pieces, group) for x in (query, key, value))
    out = whole_attention(query, key, value, causal, mask, dropout, scale)
    return _SplitByTokens.apply(out, pieces, group)


def split_by_heads(x: Tensor, pieces: Pieces, group: Group) -> Tensor:
    """[batch, a, this rank's t tokens, d] → [batch, a/n, s, d]."""
    batch, heads, tokens, width = x.shape
    ranks = len(pieces.sizes)
    # An all-to-all cuts and joins along dimension 0, so the ranks and the tokens go first.
    sent = x.unflatten(HEADS, (ranks, heads // ranks)).permute(1, 3, 0, 2, 4)
    sent = sent.contiguous().flatten(0, 1)  # [n × t, batch, a/n, d]
    received = x.new_empty(pieces.length, batch, heads // ranks, width)
    dist.all_to_all_single(received, sent, pieces.sizes, [tokens] * ranks, group)
    return pieces.in_natural_order(received, 0).permute(1, 2, 0, 3)


def split_by_tokens(x: Tensor, pieces: Pieces, group: Group) -> Tensor:
    """[batch, a/n, s, d] → [batch, a, this rank's t tokens, d]."""
    batch, heads, _, width = x.shape
    rank, ranks = rank_and_size(group)
    tokens = pieces.sizes[rank]
    sent = pieces.in_rank_order(x.permute(2, 0, 1, 3), 0).contiguous()  # [s, batch, a/n, d]
    received = x.new_empty(ranks * tokens, batch, heads, width)
    dist.all_to_all_single(received, sent, [tokens] * ranks, pieces.sizes, group)
    # Stored as [batch, t, a, d], so that joining the heads afterwards needs no copy.
    joined = received.unflatten(0, (ranks, tokens)).permute(2, 1, 0, 3, 4).flatten(2, 3)
    return joined.transpose(1, 2)


class _SplitByHeads(torch.autograd.Function):
    """Forward: all-to-all, from tokens to heads. Backward: all-to-all, from heads to tokens.

    Every element moves to one place and nothing is summed, so its gradient takes the way back.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, pieces: Pieces, group: Group) -> Tensor:
        ctx.pieces, ctx.group = pieces, group
        return split_by_heads(x, pieces, group)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return split_by_tokens(grad, ctx.pieces, ctx.group), None, None


class _SplitByTokens(torch.autograd.Function):
    """Forward: all-to-all, from heads to tokens. Backward: all-to-all, from tokens to heads."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, pieces: Pieces, group: Group) -> Tensor:
        ctx.pieces, ctx.group = pieces, group
        return split_by_tokens(x, pieces, group)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return split_by_heads(grad, ctx.pieces, ctx.group), None, None
