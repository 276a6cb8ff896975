"""A transformer of two blocks in plain torch, which knows nothing of parallelism."""

import tiny
import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, HEAD_DIMENSION = 32, 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (
            linear(normed).view(*x.shape[:2], -1, HEAD_DIMENSION).transpose(1, 2)
            for linear in (self.q, self.k, self.v)
        )
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


def transformer() -> nn.Sequential:
    torch.manual_seed(0)
    embedding, head = nn.Embedding(tiny.VOCABULARY, WIDTH), nn.Linear(WIDTH, tiny.VOCABULARY)
    return nn.Sequential(embedding, Block(), Block(), head)
