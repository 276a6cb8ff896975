"""Draw a model's parameters so that mistakes show, and so that each element says where it is from."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mplearn.errors import UsageError

_PLACE_BITS = 30  # of a float64's 52. The rest keep the value random
_PLACE_MASK = (1 << _PLACE_BITS) - 1


@torch.no_grad()
def draw_parameters(model: nn.Module, generator: torch.Generator) -> None:
    if (size := sum(parameter.numel() for parameter in model.parameters())) > _PLACE_MASK:
        raise UsageError(
            f"compare takes at most {_PLACE_MASK:,} parameters, not {size:,}. Shrink it."
        )
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator, dtype=torch.float64)
        if parameter.dim() > 1:  # scaled by fan-in, so that activations do not saturate
            parameter.copy_(noise.div_(math.sqrt(max(1, math.prod(parameter.shape[1:])))))
        else:  # around its old mean, so that a norm's gain stays near 1
            parameter.copy_(parameter.mean().nan_to_num() + 0.1 * noise)
        parameter.grad = None


@torch.no_grad()
def keep_the_signal(model: nn.Module, forward: Callable[[], object]) -> None:
    """Rescale each layer's weight so that its output has size 1, during one `forward()`.

    Otherwise the input fades layer by layer, and a mistake early in a deep model never arrives.
    """
    scaled: set[Tensor] = set()

    def rescale(layer: Any, args: Any, kwargs: Any, output: Any) -> Any:
        if layer.weight in scaled or not isinstance(output, Tensor):
            return None
        scaled.add(layer.weight)
        if 0 < (size := float(output.square().mean().sqrt())) < math.inf:
            layer.weight.div_(size)
        return layer.forward(*args, **kwargs)

    layers = (m for m in model.modules() if isinstance(getattr(m, "weight", None), nn.Parameter))
    matrices = [layer for layer in layers if layer.get_parameter("weight").dim() > 1]
    hooks = [
        layer.register_forward_hook(rescale, with_kwargs=True, prepend=True) for layer in matrices
    ]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    forward()
    for hook in hooks:
        hook.remove()
    for buffer, before in buffers:
        buffer.copy_(before)


@torch.no_grad()
def write_places(parameters: Sequence[Tensor]) -> None:
    """Put each element's place among all the elements into the last bits of its value."""
    start = 0
    for parameter in parameters:
        places = torch.arange(start, start + parameter.numel()).view(parameter.shape)
        parameter.view(torch.int64).bitwise_and_(~_PLACE_MASK).bitwise_or_(places)
        start += parameter.numel()


def read_places(values: Tensor) -> Tensor:
    """The place that each value says it has. A value that is not the reference's says anything."""
    return values.view(torch.int64) & _PLACE_MASK
