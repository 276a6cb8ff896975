"""What a rank does in each kind of step, during one call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..weight_gradients import WeightGradStore
from .batches import Microbatch, SummedLoss
from .graphs import StageGraph, finish_backward
from .mail import Mail
from .ordering import Parcel, Transfer
from .schedule import Step


@dataclass
class Worker:
    stages: Mapping[int, Callable[..., Any]]
    last_stage: int
    microbatches: Sequence[Microbatch]
    loss: SummedLoss | None
    mail: Mail
    device: torch.device

    postponed: WeightGradStore = field(default_factory=list)  # where a backward leaves its W
    results: dict[int, Tensor] = field(default_factory=dict)  # each microbatch's loss or output
    input_gradients: dict[int, Tensor] = field(default_factory=dict)
    _graphs: dict[tuple[int, int], StageGraph] = field(default_factory=dict)
    _weight_work: dict[tuple[int, int], WeightGradStore] = field(default_factory=dict)

    def run(self, program: Sequence[Step | Transfer]) -> None:
        for entry in program:
            if isinstance(entry, Transfer):
                self.mail.start(entry)
                continue
            kind, stage, i = entry
            if kind == "F":
                self._forward(stage, i)
            else:
                with self._without_autocast():
                    if kind in ("B", "BW"):
                        self._backward_input(stage, i)
                    if kind in ("W", "BW"):
                        finish_backward(self._weight_work.pop((stage, i)))
            self.mail.finish_sending()  # they have had this step's time to leave
        self.mail.finish_sending()

    def _forward(self, stage: int, i: int) -> None:
        inputs, targets, keywords = self.microbatches[i]
        x = inputs if stage == 0 else self.mail.take(Parcel(stage - 1, i, is_gradient=False))
        assert x is not None
        graph = self._graphs[stage, i] = StageGraph()
        y = self.stages[stage](graph.enter(x), **keywords)
        if stage == self.last_stage and self.loss is not None:
            y = self.loss(y, targets)
        if not isinstance(y, Tensor):
            raise ValueError(f"Stage {stage} must return one tensor, not a {type(y).__name__}.")
        graph.leave(y)
        if stage == self.last_stage:
            self.results[i] = y.detach()
        else:
            self.mail.put(Parcel(stage, i, is_gradient=False), y)

    def _backward_input(self, stage: int, i: int) -> None:
        graph = self._graphs.pop((stage, i))
        if stage == self.last_stage:
            graph.give(torch.ones_like(self.results[i]))
        else:
            graph.give(self.mail.take(Parcel(stage, i, is_gradient=True)))
        gradient = graph.backward()
        self._weight_work[stage, i] = self.postponed.copy()
        self.postponed.clear()
        if stage > 0:
            self.mail.put(Parcel(stage - 1, i, is_gradient=True), gradient)
        elif gradient is not None:
            self.input_gradients[i] = gradient

    def _without_autocast(self) -> contextlib.AbstractContextManager[Any]:
        """A caller's autocast is meant for forward, but has to enclose the whole call."""
        if is_autocasting(self.device):
            return torch.autocast(self.device.type, enabled=False)
        return contextlib.nullcontext()


def is_autocasting(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
