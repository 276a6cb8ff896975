"""Follow one optimizer on its rank. Call all of this in `unobserved()`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from mplearn.torch_internals.operators import unobserved, write_count
from mplearn.watching.history import Look, Steps, Weight
from mplearn.watching.samples import Sample, sample

_FIRST_STEPS = 10
_KEPT_RHYTHMS = 200


def is_looked_at(step: int) -> bool:
    """The first steps, and then 12, 16, 24, 32, 48 and so on. So a long run costs almost nothing."""
    return step <= _FIRST_STEPS or step // (step & -step) in (1, 3)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class OptimizerTrack:
    """It keeps no tensor alive, so the program's memory is what it would be without it."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.weights: dict[int, tuple[weakref.ref[Tensor], Weight]] = {}  # by the tensor's id
        self._before: list[tuple[Tensor, Sample, dict[str, Any]]] = []
        self._moving: list[weakref.ref[Tensor]] = []  # the parameters that the last look saw change
        self._mark: tuple[int, Sample] | None = None
        self._backward_passes = 0
        self._calls_in_step: int | None = None
        self._owners: list[weakref.ref[Any]] = []

    def add(self, parameter: Tensor, weight: Weight) -> None:
        self.weights[id(parameter)] = weakref.ref(parameter), weight

    def knows(self, parameter: Tensor) -> bool:
        return id(parameter) in self.weights and self.weights[id(parameter)][0]() is parameter

    def end_with(self, owners: list[Any]) -> None:
        """A function's model is gone when the rank ends. So take a last look as its owners go."""
        self._owners = [weakref.ref(owner, self._owner_gone(weakref.ref(self))) for owner in owners]

    @staticmethod
    def _owner_gone(track: weakref.ref[OptimizerTrack]) -> Callable[[Any], None]:
        def look(_: Any) -> None:
            if alive := track():
                with unobserved():
                    alive.last_look()

        return look

    def before_step(self, optimizer: Optimizer) -> None:
        self._check_mark()
        self._before = []
        if is_looked_at(self.steps.count + 1):
            for group in optimizer.param_groups:
                settings = _settings(optimizer, group)
                self._before += [(p, sample(p), settings) for p in group["params"]]

    def after_step(self, backward_passes: int, calls: int, calls_in_step: int) -> None:
        steps = self.steps
        steps.count += 1
        steps.calls = hash((steps.calls, calls))
        self._note_rhythm(backward_passes)
        steps.communicates |= calls_in_step > 0
        if self._calls_in_step not in (None, calls_in_step):  # it averages in some steps only
            steps.rewritten_after = steps.count
        self._calls_in_step = calls_in_step
        if self._before:
            self._moving = []
            for parameter, before, settings in self._before:
                if not self.knows(parameter):  # the step has replaced it
                    continue
                # A closure makes the gradients inside the step, so read them only now.
                grad = parameter.grad if parameter.is_leaf else None
                look = Look(
                    before, None if grad is None else sample(grad), sample(parameter), settings
                )
                self.weights[id(parameter)][1].looks[steps.count] = look
                if look.after != before:
                    self._moving.append(weakref.ref(parameter))
            self._before = []
        self._mark = self._read_mark()

    def last_look(self) -> None:
        self._check_mark()
        for parameter, weight in self.living():
            weight.last = sample(parameter)

    def living(self) -> Iterator[tuple[Tensor, Weight]]:
        for reference, weight in self.weights.values():
            if (parameter := reference()) is not None:
                yield parameter, weight

    def _note_rhythm(self, backward_passes: int) -> None:
        passes, self._backward_passes = backward_passes - self._backward_passes, backward_passes
        rhythm = self.steps.rhythm
        if len(rhythm) < _KEPT_RHYTHMS:
            if rhythm and rhythm[-1][0] == passes:
                rhythm[-1][1] += 1
            else:
                rhythm.append([passes, 1])

    def _check_mark(self) -> None:
        if self._mark and self._read_mark() not in (None, self._mark):
            self.steps.rewritten_after = self.steps.count

    def _read_mark(self) -> tuple[int, Sample] | None:
        """It changes if the weights are written. Writes to `.data` are not counted, so it also has
        the values of one parameter, and of another in the next step."""
        parameters = [p for reference in self._moving if (p := reference()) is not None]
        if not parameters or len(parameters) < len(self._moving):
            return None
        values = sample(parameters[self.steps.count % len(parameters)])
        return sum(map(write_count, parameters)), values


def _settings(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {"class": type(optimizer).__name__}
    for name, value in group.items():
        if isinstance(value, Tensor):
            value = memoryview(sample(value)).cast("d").tolist()
        parts = value if type(value) in (tuple, list) else [value]
        if name != "params" and parts and all(isinstance(part, int | float) for part in parts):
            settings[name] = float(parts[0]) if len(parts) == 1 else tuple(map(float, parts))
    return settings
