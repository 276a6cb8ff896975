"""The model whose norms' gradients are summed in lesson 10's last exercise."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from mplearn.parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    gather_from_group,
    split_to_group,
)


def _unchanged(x: Tensor) -> Tensor:
    return x


class NormedAttention(nn.Module):
    """Attention with five norms, each of which sees a tensor of its own."""

    def __init__(self, hidden: int, head_width: int) -> None:
        super().__init__()
        self.hidden, self.head_width = hidden, head_width
        self.group: dist.ProcessGroup | None = None
        self.split: Callable[[Tensor], Tensor] = _unchanged
        self.gather: Callable[[Tensor], Tensor] = _unchanged
        self.first_norm = nn.LayerNorm(hidden)
        self.attention_norm = nn.LayerNorm(hidden)
        self.qkv: nn.Module = nn.Linear(hidden, 3 * hidden)
        self.query_norm = nn.RMSNorm(head_width, eps=1e-5)
        self.key_norm = nn.RMSNorm(head_width, eps=1e-5)
        self.out: nn.Module = nn.Linear(hidden, hidden)
        self.last_norm = nn.LayerNorm(hidden)

    def forward(self, x: Tensor) -> Tensor:
        x = self.split(self.first_norm(x))
        qkv = self.qkv(self.attention_norm(x))
        q, k, v = qkv.unflatten(-1, (-1, self.head_width)).transpose(1, 2).chunk(3, 1)
        z = F.scaled_dot_product_attention(self.query_norm(q), self.key_norm(k), v, is_causal=True)
        x = x + self.out(z.transpose(1, 2).flatten(2))
        return self.last_norm(self.gather(x))


def shard_all_but_the_norms(model: Any, group: dist.ProcessGroup, length: int) -> nn.Module:
    """Tensor and sequence parallelism, in place. Nothing sums the norms' gradients."""
    options: dict[str, Any] = {"group": group, "sequence_parallel": True}
    sections = [model.hidden] * 3
    model.group = group
    model.split = partial(split_to_group, dim=1, group=group)
    model.gather = partial(gather_from_group, dim=1, group=group, size=length)
    model.qkv = ColumnParallelLinear.from_linear(
        model.qkv, sections=sections, length=length, **options
    )
    model.out = RowParallelLinear.from_linear(model.out, **options)
    return model
