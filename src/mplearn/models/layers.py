"""Layers that torch.nn does not have."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Conv1D(nn.Module):
    """GPT-2's linear layer. Despite the name it is no convolution: y = xW + b, with W [in, out].

    The outputs come first among the arguments, as in the `transformers` library.
    """

    def __init__(self, nf: int, nx: int) -> None:
        super().__init__()
        self.nf, self.nx = nf, nx  # output features, input features
        self.weight = nn.Parameter(0.02 * torch.randn(nx, nf))
        self.bias = nn.Parameter(torch.zeros(nf))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.nx)  # addmm takes matrices only
        return torch.addmm(self.bias, rows, self.weight).view(*x.shape[:-1], self.nf)

    def extra_repr(self) -> str:
        return f"nf={self.nf}, nx={self.nx}"


class GatedMLP(nn.Module):
    """The MLP of Llama-style models (SwiGLU; Shazeer 2020, arXiv 2002.05202)."""

    def __init__(self, features: int, hidden: int, bias: bool = True) -> None:
        super().__init__()
        self.gate = nn.Linear(features, hidden, bias)
        self.up = nn.Linear(features, hidden, bias)
        self.down = nn.Linear(hidden, features, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))
