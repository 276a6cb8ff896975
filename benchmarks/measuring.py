"""How long it takes to measure a GPT-3 layer on `meta` tensors and predict its timeline.

python benchmarks/measuring.py
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from timing import describe_machine, interleaved_medians
from torch import Tensor, nn

import mplearn
from mplearn.parallel import ColumnParallelLinear, ParallelMLP, RowParallelLinear
from mplearn.performance import Timeline, restart_measuring

HIDDEN, HEADS, TOKENS, RANKS = 12288, 96, 2048, 8
ON_META = {"device": "meta", "dtype": torch.bfloat16}


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(HIDDEN, **ON_META)
        self.query_key_value = ColumnParallelLinear(HIDDEN, 3 * HIDDEN, **ON_META)
        self.projection = RowParallelLinear(HIDDEN, HIDDEN, **ON_META)
        self.mlp_norm = nn.LayerNorm(HIDDEN, **ON_META)
        self.mlp = ParallelMLP(HIDDEN, [4 * HIDDEN], HIDDEN, **ON_META)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.query_key_value(self.attention_norm(x)).unflatten(-1, (-1, 3, HIDDEN // HEADS))
        query, key, value = heads.transpose(1, 2).unbind(3)  # each [batch, heads, tokens, width]
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=0.1, is_causal=True)
        x = x + F.dropout(self.projection(mixed.transpose(1, 2).flatten(2)), 0.1)
        return x + F.dropout(self.mlp(self.mlp_norm(x)), 0.1)


def step() -> None:
    layer = Layer()
    x = torch.empty(1, TOKENS, HIDDEN, requires_grad=True, **ON_META)
    restart_measuring()
    layer(x).backward(torch.empty_like(x))


def measured_timeline() -> Timeline:
    return mplearn.run(step, RANKS, measure=True).timeline("a100")


def main() -> None:
    describe_machine()
    done = mplearn.run(step, RANKS, measure=True)
    weights, attention = 24 * TOKENS * HIDDEN**2, 2 * TOKENS**2 * HIDDEN  # causal: half the scores
    assert sum(used.flops for used in done.usage) == 3 * weights + 3.5 * attention
    print(f"Each rank: {done.usage[0]}\n{done.timeline('a100')}\n")
    contenders = {
        "GPT-3 layer, 8 ranks, with its timeline": measured_timeline,
        "the same, not measured": lambda: mplearn.run(step, RANKS),
    }
    interleaved_medians(contenders, 11)


if __name__ == "__main__":
    main()
