"""What a profile runs: one rank's shard of a part of the GPT, with inputs to suit it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mplearn.config import TransformerConfig
from mplearn.models import GPT, TransformerLayer, parallelize
from mplearn.models.gpt import Embeddings
from mplearn.profiling.sweeps import Point

_BUILDERS: dict[str, Callable[[TransformerConfig], nn.Module]] = {
    "embedding": Embeddings,
    "mlp": lambda config: TransformerLayer(config).mlp,
    "attention": lambda config: TransformerLayer(config).attention,
    "layer": TransformerLayer,
    "gpt": GPT,
}


class Workload:
    """Made on each rank. On `meta` it has shapes only, and no rank ever allocates the whole part."""

    def __init__(self, point: Point, device: torch.device) -> None:
        config, dtype = point.config(), getattr(torch, point.dtype)
        with torch.device("meta"):
            whole = _BUILDERS[point.part](config)
        self.module: nn.Module = parallelize(whole)
        self.whole_parameters, self.parameters = _count(whole), _count(self.module)
        for name, parameter in self.module.named_parameters():
            values = torch.empty(parameter.shape, dtype=dtype, device=device)
            if values.dim() > 1:
                values.normal_(0, 0.02)
            else:
                values.fill_(name.endswith("weight"))  # a norm's scale is 1, and a bias is 0
            torch.utils.swap_tensors(parameter, nn.Parameter(values))  # which keeps the head tied

        torch.manual_seed(0)  # the inputs are replicated
        tokens, states = (point.batch, point.seq), (point.batch, point.seq, point.hidden)
        like: dict[str, Any] = {"device": device, "dtype": dtype}
        if point.vocab:  # the GPT takes targets too, and gives its loss
            count = 2 if point.part == "gpt" else 1
            self._inputs = [torch.randint(point.vocab, tokens, device=device) for _ in range(count)]
        else:  # as in the middle of a model, where the input needs its gradient
            self._inputs = [torch.randn(states, **like).requires_grad_()]
        self._upstream = None if point.part == "gpt" else torch.randn(states, **like)

    def forward(self) -> Tensor:
        return self.module(*self._inputs)

    def backward(self, output: Tensor) -> None:
        output.backward(self._upstream)

    def forget_gradients(self) -> None:
        for leaf in (*self.module.parameters(), *self._inputs):
            leaf.grad = None


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
