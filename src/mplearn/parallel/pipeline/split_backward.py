"""Make a model's backward leave its weights' gradients for later."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..weight_gradients import GradientFrom, WeightGradStore, linear


@contextlib.contextmanager
def postponing(model: nn.Module, postponed: WeightGradStore) -> Iterator[None]:
    """Within this, backward adds the linear layers' weight gradients to `postponed`, as work to do.

    It must enclose backward as well as forward, since recomputation runs the layers again there.
    Norms, biases and embeddings get their gradients at once: those are cheap.
    """
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if hasattr(module, "postponed"):
                undo.callback(setattr, module, "postponed", module.postponed)
                module.postponed = postponed  # type: ignore[assignment]
            elif type(module).forward is nn.Linear.forward and "forward" not in vars(module):
                undo.callback(vars(module).pop, "forward")
                vars(module)["forward"] = functools.partial(_forward, module, postponed)
        yield


def finish_backward(work: WeightGradStore) -> None:
    """Do what a backward deferred. It runs within autograd, so a profiler counts it as backward."""

    def do_all() -> None:
        while work:
            work.pop()()  # which frees that layer's input and gradient

    if work:
        GradientFrom.apply(torch.empty(0, device="cpu", requires_grad=True), do_all).backward()


def _forward(layer: Any, postponed: WeightGradStore, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias, postponed)
