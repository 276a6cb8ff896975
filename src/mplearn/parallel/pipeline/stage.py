"""One stage's forward and backward passes, and what it keeps between them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..weight_gradients import WeightGradStore
from .batches import Microbatch, SummedLoss
from .graphs import end_graph, finish_backward, start_graph


class StageOutput(NamedTuple):
    """What a stage returns if it has a loss of its own, such as an MoE layer's balance loss.

    `aux_loss` is a scalar: a mean over the microbatch. It is added to the step's loss, weighted by the
    microbatch's share of the batch's samples.
    """

    output: Any
    aux_loss: Tensor


@dataclass
class StageRunner:
    """Runs one stage during one call of the pipeline. Each dict is keyed by microbatch."""

    number: int
    is_last: bool
    module: Callable[..., Any]
    microbatches: Sequence[Microbatch]
    loss_fn: SummedLoss | None
    weight_grads: WeightGradStore  # where the linear layers leave the work that they defer
    device: torch.device

    losses: list[Tensor] = field(default_factory=list)  # this stage's part of the batch's loss
    outputs: dict[int, Tensor] = field(default_factory=dict)  # of a last stage with no `loss_fn`
    grad_y: dict[int, Tensor | None] = field(default_factory=dict)
    grad_x: dict[int, Tensor] = field(default_factory=dict)
    _in_flight: dict[int, tuple[Tensor | None, list[Tensor]]] = field(default_factory=dict)
    _deferred: dict[int, WeightGradStore] = field(default_factory=dict)

    def forward(self, i: int, x: Tensor | None) -> Any:
        """Microbatch i's output. The first stage is given no `x`, and reads the batch."""
        inputs, targets, keywords, share = self.microbatches[i]
        x = inputs if x is None else x
        assert x is not None
        y, losses = self.module(start_graph(x, self.grad_x, i), **keywords), []
        if isinstance(y, StageOutput):
            y, losses = y.output, [share * self._checked(y.aux_loss)]

        if self.is_last and self.loss_fn is not None:
            losses.append(self.loss_fn(y, targets))
        elif not isinstance(y, Tensor):
            raise ValueError(
                f"Stage {self.number} must return one tensor, not a {type(y).__name__}. "
                "To add a loss of its own, return StageOutput(tensor, aux_loss)."
            )
        elif self.is_last:
            self.outputs[i] = y.detach()
        self.losses += [loss.detach() for loss in losses]
        self._in_flight[i] = None if self.is_last else end_graph(y, self.grad_y, i), losses
        return y

    def backward(self, i: int, defer_weights: bool) -> Tensor | None:
        """Backpropagate `grad_y[i]` and this stage's losses. Return the input's gradient, if any."""
        y, losses = self._in_flight.pop(i)
        roots = [loss for loss in losses if loss.requires_grad]
        if y is not None and self.grad_y[i] is not None:
            roots.append(y)
        if roots:
            with _without_autocast(self.device):
                torch.autograd.backward(roots)
        self._deferred[i] = self.weight_grads.copy()
        self.weight_grads.clear()
        if not defer_weights:
            self.backward_weights(i)
        return self.grad_x.pop(i, None) if self.number > 0 else None

    def backward_weights(self, i: int) -> None:
        with _without_autocast(self.device):
            finish_backward(self._deferred.pop(i))

    def _checked(self, aux_loss: Tensor) -> Tensor:
        if not isinstance(aux_loss, Tensor) or aux_loss.ndim:
            found = list(aux_loss.shape) if isinstance(aux_loss, Tensor) else repr(aux_loss)
            raise ValueError(
                f"Stage {self.number}'s aux_loss must be a scalar tensor, such as a mean, not {found}."
            )
        return aux_loss


def is_autocasting(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A caller's autocast is meant for forward, but has to enclose the whole call."""
    if is_autocasting(device):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
