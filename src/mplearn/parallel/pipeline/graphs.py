"""One microbatch's autograd graph through one stage, cut off from the stages on either side.

The plain way is to keep the input as a leaf, and the output to call backward on. But that keeps both in
memory until then, needed or not. Here only the graph is kept, with what its own nodes have saved.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..weight_gradients import WeightGradStore


def start_graph(x: Tensor, grad_x: dict[int, Tensor], i: int) -> Tensor:
    """`x`, as the start of a graph. Backward will put its gradient in `grad_x[i]`."""
    return _GraphStart.apply(_anchor(), x.detach, grad_x, i) if x.requires_grad else x


def end_graph(y: Tensor, grad_y: dict[int, Tensor | None], i: int) -> Tensor | None:
    """A scalar to call backward on in place of `y`. It pops `grad_y[i]`, so that is freed once used."""
    return _GraphEnd.apply(y, functools.partial(grad_y.pop, i)) if y.requires_grad else None


def finish_backward(work: WeightGradStore) -> None:
    """Do what a backward deferred. It runs within autograd, so a profiler counts it as backward."""

    def do_all() -> None:
        while work:
            work.pop()()  # which frees that layer's input and gradient

    if work:
        _GraphEnd.apply(_anchor(), do_all).backward()


def _anchor() -> Tensor:
    """Autograd records a function only if one of its arguments requires a gradient."""
    return torch.empty(0, device="cpu", requires_grad=True)


class _GraphStart(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, get_x: Callable[[], Tensor], grad_x: dict[int, Tensor], i: int
    ) -> Tensor:
        ctx.grad_x, ctx.i = grad_x, i
        return get_x()  # if x were an argument, the graph would keep it

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.grad_x[ctx.i] = grad
        return None, None, None, None


class _GraphEnd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, get_grad_y: Callable[[], Tensor | None]) -> Tensor:
        ctx.get_grad_y = get_grad_y
        return y.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None]:
        return ctx.get_grad_y(), None
