"""Attention between one block of queries and one block of keys, written to be read."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..rng import borrowed_generators, rng_state, set_rng_state
from .attention import HEADS, for_every_head, summed_by_kv_head


class Block(NamedTuple):
    """A kernel's inputs. It has at least one query and one key."""

    query: Tensor  # [batch, heads, queries, d]
    key: Tensor  # [batch, KV heads, keys, d]
    value: Tensor  # [batch, KV heads, keys, d]
    causal: bool  # the block is square, and query i may attend to keys 0 to i
    mask: Tensor | None  # [batch or 1, 1, queries, keys], with `causal` already in it
    scale: float
    dropout: float


class BlockKernel(ABC):
    """What ring attention computes at each step."""

    @abstractmethod
    def forward(self, block: Block) -> tuple[Tensor, Tensor, Any]:
        """The output, each query's lse (log Σ exp(score)), and what `backward` needs to replay dropout.

        A query with no key to attend to gets zeros and −∞.
        """

    @abstractmethod
    def backward(
        self, block: Block, grad: Tensor, out: Tensor, log_sum: Tensor, replay: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """This block's partial sums of ∇query, ∇key and ∇value.

        `out` and `log_sum`, the lse, are over the *whole* sequence's keys. The lse is finite.
        """

    def why_not(self, block: Block) -> str | None:
        """The reason, if the kernel cannot take blocks like this one."""
        return None


class ReadableKernel(BlockKernel):
    """Plain matmuls, for any device, dtype, mask and dropout. It builds a block's scores."""

    def forward(self, block: Block) -> tuple[Tensor, Tensor, Any]:
        query, key, value = _widened(block)
        scores = _scores(query, key, block)
        lse = scores.logsumexp(-1)
        weights = torch.exp(scores - lse.nan_to_num(neginf=0).unsqueeze(-1))
        replay = rng_state(query.device) if block.dropout else None
        weights = F.dropout(weights, block.dropout)
        return weights @ value, lse, replay  # [queries, keys] @ [keys, d]

    def backward(
        self, block: Block, grad: Tensor, out: Tensor, log_sum: Tensor, replay: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = _widened(block)
        grad = grad.to(query.dtype)
        weights = torch.exp(_scores(query, key, block) - log_sum.unsqueeze(-1))
        kept = _drop_again(weights, block.dropout, replay)
        grad_value = kept.mT @ grad  # [keys, queries] @ [queries, d]
        grad_kept = grad @ value.mT  # [queries, d] @ [d, keys]
        # Softmax's backward needs Σ weight × ∇weight over every key of every block. That is ∇y · y.
        mean = (grad * out).sum(-1, keepdim=True)
        grad_scores = (kept * grad_kept - weights * mean) * block.scale
        grad_query = grad_scores @ key  # [queries, keys] @ [keys, d]
        grad_key = grad_scores.mT @ query  # [keys, queries] @ [queries, d]
        heads = block.key.size(HEADS)
        return grad_query, summed_by_kv_head(grad_key, heads), summed_by_kv_head(grad_value, heads)


def _scores(query: Tensor, key: Tensor, block: Block) -> Tensor:
    scores = query @ key.mT * block.scale  # [queries, d] @ [d, keys]
    allowed = block.mask
    if allowed is None and block.causal:
        allowed = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    return scores if allowed is None else scores.masked_fill(~allowed, -torch.inf)


def _widened(block: Block) -> list[Tensor]:
    """Query, key and value in float32 at least, and with as many heads as each other."""
    dtype, heads = torch.promote_types(block.query.dtype, torch.float32), block.query.size(HEADS)
    return [for_every_head(x.to(dtype), heads) for x in (block.query, block.key, block.value)]


def _drop_again(weights: Tensor, dropout: float, state: Tensor) -> Tensor:
    """Draw forward's mask a second time: keeping it would take a byte for every score."""
    if not dropout:
        return weights
    with borrowed_generators(weights.device):
        set_rng_state(state, weights.device)
        return F.dropout(weights, dropout)
