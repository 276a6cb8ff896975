"""One microbatch's autograd graph through one stage, cut off from the stages on either side.

The plain way is to keep the input as a leaf, and the output to call backward on. But that keeps both in
memory until then, needed or not. Here only the graph is kept, with what its own nodes have saved.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..weight_gradients import WeightGradStore


class StageGraph:
    def __init__(self) -> None:
        self._root: Tensor | None = None
        # The nodes get these lists, and not `self`: a cycle would keep memory until it is collected.
        self._output_gradient: list[Tensor] = []
        self._input_gradient: list[Tensor] = []

    def enter(self, x: Tensor) -> Tensor:
        """Start the graph at `x`."""
        if not x.requires_grad:
            return x
        return _Entrance.apply(_anchor(), x.detach, self._input_gradient.append)

    def leave(self, y: Tensor) -> None:
        """End it at `y`."""
        if y.requires_grad:
            self._root = _Exit.apply(y, self._output_gradient.pop)

    def give(self, gradient: Tensor | None) -> None:
        """Hand over the output's gradient, so that backward can free it as soon as it is used."""
        if gradient is not None:
            self._output_gradient.append(gradient)

    def backward(self) -> Tensor | None:
        """The input's gradient, if it has one."""
        if self._root is not None and self._output_gradient:
            self._root.backward()
        return self._input_gradient.pop() if self._input_gradient else None


def finish_backward(work: WeightGradStore) -> None:
    """Do what a backward put off. It runs within autograd, so that a profiler counts it as backward."""

    def do_all() -> None:
        while work:
            work.pop()()  # which frees that layer's input and gradient

    if work:
        _Exit.apply(_anchor(), do_all).backward()


def _anchor() -> Tensor:
    """Autograd records a function only if one of its arguments requires a gradient."""
    return torch.empty(0, device="cpu", requires_grad=True)


class _Entrance(torch.autograd.Function):
    """Forward: the tensor from `fetch`. Backward: pass its gradient to `deliver`."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, fetch: Callable[[], Tensor], deliver: Callable[[Tensor], None]
    ) -> Tensor:
        ctx.deliver = deliver
        return fetch()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.deliver(grad)
        return None, None, None


class _Exit(torch.autograd.Function):
    """Forward: a scalar that stands in for y. Backward: y's gradient is what `fetch` returns."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, fetch: Callable[[], Tensor | None]) -> Tensor:
        ctx.fetch = fetch
        return y.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None]:
        return ctx.fetch(), None
