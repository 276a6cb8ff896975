"""Self-attention with its heads divided among the ranks (Shoeybi et al. 2019, arXiv 1909.08053)."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ..dropout import RandomStream
from ..heads import attend, check_heads
from ..modules import ParallelModule
from ..shards import Group, rank_and_size
from .linear import ColumnParallelLinear, RowParallelLinear


class ParallelSelfAttention(ParallelModule):
    """A column layer, attention on this rank's heads, and a row layer: one all-reduce each way.

    With fewer `key_heads` than `heads`, neighbouring query heads share their keys and values.
    `dropout` drops attention weights. Those are sharded, so `stream` must differ between the ranks.
    `sequence_parallel` and `length` are as for the two layers. Seed every rank alike, and the
    weights are one device's.
    """

    def __init__(
        self,
        hidden: int,
        heads: int,
        key_heads: int | None = None,
        *,
        causal: bool = True,
        bias: bool = True,
        dropout: float = 0.0,
        stream: RandomStream | None = None,
        group: Group = None,
        sequence_parallel: bool = False,
        length: int | None = None,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        key_heads = heads if key_heads is None else key_heads
        ranks = rank_and_size(group)[1]
        check_heads(hidden, heads, key_heads, ranks)
        if dropout and stream is None:
            raise ValueError(
                "Attention dropout needs a stream that differs between the ranks. "
                "Pass stream=RandomStream(seed, dist.get_rank(group))."
            )
        self.group, self.causal, self.dropout, self.stream = group, causal, dropout, stream
        self.head_width = hidden // heads
        self.local_heads = [heads // ranks, key_heads // ranks, key_heads // ranks]  # of q, k and v
        self.attend: Callable[..., Tensor] = attend

        # One matrix makes Q, K and V. A rank needs its heads of each, so each is split on its own.
        sections = [count * self.head_width for count in (heads, key_heads, key_heads)]
        options: dict[str, Any] = {"generator": generator, "device": device, "dtype": dtype}
        options |= {"group": group, "sequence_parallel": sequence_parallel}
        self.qkv = ColumnParallelLinear(
            hidden, sum(sections), bias, sections=sections, length=length, **options
        )
        self.out = RowParallelLinear(hidden, hidden, bias, **options)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (-1, self.head_width))  # [batch, s, this rank's heads, d]
        q, k, v = (part.transpose(-2, -3) for part in heads.split(self.local_heads, -2))
        dropout = self.dropout if self.training else 0.0
        with self._drawing(x.device) if dropout else contextlib.nullcontext():
            y = self.attend(q, k, v, causal=self.causal, mask=mask, dropout=dropout)
        return self.out(y.transpose(-2, -3).flatten(-2))  # [batch, s, h / ranks] → [batch, s, h]

    @classmethod
    def from_attention(cls, attention: Any, group: Group = None, **options: Any) -> Self:
        """This rank's part of an `mplearn.models.SelfAttention`."""
        if not hasattr(attention, "qkv") or not hasattr(attention, "key_heads"):
            raise ValueError(
                f"from_attention takes an mplearn.models.SelfAttention, not a "
                f"{type(attention).__name__}. For another, cut its fused matrix with "
                "ColumnParallelLinear.from_linear(qkv, sections=[q, k, v])."
            )
        sizes = attention.out.out_features, attention.heads, attention.key_heads
        options = {"causal": attention.causal, "dropout": attention.dropout, **options}
        placement = {name: options.pop(name, None) for name in ("device", "dtype")}
        layer = cls(
            *sizes, bias=attention.qkv.bias is not None, group=group, device="meta", **options
        )
        layer.qkv.keep_shards_of(attention.qkv.weight, attention.qkv.bias)
        layer.out.keep_shards_of(attention.out.weight, attention.out.bias)
        return layer.to(**placement).train(attention.training)

    def _drawing(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        assert self.stream is not None
        return self.stream.drawing(device)
