"""Follow one optimizer on its rank. Call all of this in `unobserved()`."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from mplearn.torch_internals.operators import unobserved, write_count
from mplearn.watching.steps.history import Look, Steps, Weight
from mplearn.watching.steps.models import Models
from mplearn.watching.steps.samples import Sample, numbers, sample

_FIRST_STEPS = 10
_KEPT_RHYTHMS = 200


def is_looked_at(step: int) -> bool:
    """The first steps, and then 12, 16, 24, 32, 48 and so on. So a long run costs almost nothing."""
    return step <= _FIRST_STEPS or step // (step & -step) in (1, 3)


class OptimizerTrack:
    """It holds the parameters only while the optimizer does, so the program's memory is unchanged.

    Weak references to them would not do: `swap_tensors`, and so `.to()`, would refuse to work.
    """

    def __init__(self, optimizer: Optimizer, steps: Steps, models: Models) -> None:
        self.steps, self._models = steps, models
        self.optimizer = weakref.ref(optimizer, self._optimizer_gone)
        self.weights: list[Weight] = []
        self.held: dict[int, tuple[Tensor, Weight]] = {}  # by the tensor's id
        self._before: list[tuple[Tensor, Sample, dict[str, Any]]] = []
        self._moving: list[Tensor] = []  # the parameters that the last look saw change
        self._mark: tuple[int, Sample | None] | None = None
        self._backward_passes = self._calls = 0  # at the last step
        self._calls_in_step: int | None = None

    def meet(self, parameters: list[Tensor]) -> None:
        """These are the optimizer's parameters now."""
        new = {number: p for number, p in enumerate(parameters) if id(p) not in self.held}
        if new:
            weights = self._models.describe(new, self.steps)
            self.weights += weights
            self.held |= {id(p): (p, weight) for p, weight in zip(new.values(), weights)}
        self.held = {id(p): self.held[id(p)] for p in parameters}

    def before_step(self, optimizer: Optimizer, last_call: int) -> None:
        is_look = is_looked_at(self.steps.count + 1)
        if is_look or last_call >= self._calls:  # only a call can bring averaged weights
            self._check_mark()
        self._before = []
        for group in optimizer.param_groups if is_look else ():
            settings = _settings(optimizer, group)
            self._before += [(p, sample(p), settings) for p in group["params"]]

    def after_step(self, backward_passes: int, calls: int, calls_in_step: int) -> None:
        steps = self.steps
        steps.count += 1
        steps.calls, self._calls = hash((steps.calls, calls)), calls
        self._note_rhythm(backward_passes)
        steps.communicates |= calls_in_step > 0
        if self._calls_in_step not in (None, calls_in_step):  # it averages in some steps only
            steps.rewritten_after = steps.count
        self._calls_in_step = calls_in_step
        if self._before:
            self._look()
        # The values are read only if a call or a look follows, since most steps have neither.
        is_near_a_look = is_looked_at(steps.count) or is_looked_at(steps.count + 1)
        self._mark = self._read_mark(with_values=is_near_a_look)

    def before_call(self) -> None:
        """The call may bring new weights."""
        if self._mark and self._mark[1] is None:
            with unobserved():
                self._mark = self._mark[0], self._read_sample()

    def last_look(self) -> None:
        self._check_mark()
        for parameter, weight in self.held.values():
            weight.last = sample(parameter)
        self.held, self._moving, self._before, self._mark = {}, [], [], None

    def _optimizer_gone(self, _: object) -> None:
        with unobserved():
            self.last_look()

    def _look(self) -> None:
        """A closure runs the model inside the step, so names and gradients are read only now."""
        parameters = [parameter for parameter, _, _ in self._before]
        self.meet(parameters)
        moving = []
        for parameter, before, settings in self._before:
            grad = parameter.grad if parameter.is_leaf else None
            look = Look(before, None if grad is None else sample(grad), sample(parameter), settings)
            self.held[id(parameter)][1].looks[self.steps.count] = look
            if look.after != before:
                moving.append(parameter)
        self._moving, self._before = moving or parameters, []

    def _note_rhythm(self, backward_passes: int) -> None:
        passes, self._backward_passes = backward_passes - self._backward_passes, backward_passes
        rhythm = self.steps.rhythm
        if len(rhythm) < _KEPT_RHYTHMS:
            if rhythm and rhythm[-1][0] == passes:
                rhythm[-1][1] += 1
            else:
                rhythm.append([passes, 1])

    def _check_mark(self) -> None:
        if self._read_mark(with_values=not self._mark or self._mark[1] is not None) != self._mark:
            self.steps.rewritten_after = self.steps.count

    def _read_mark(self, with_values: bool) -> tuple[int, Sample | None] | None:
        """It changes if the weights are written.

        torch does not count writes to `.data`, so it has one parameter's values too, in turns.
        """
        if not (moving := self._moving):
            return None
        return sum(map(write_count, moving)), self._read_sample() if with_values else None

    def _read_sample(self) -> Sample:
        return sample(self._moving[self.steps.count % len(self._moving)])


def _settings(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {"class": type(optimizer).__name__}
    for name, value in group.items():
        if isinstance(value, Tensor):
            value = numbers(sample(value)).tolist()
        parts = value if type(value) in (tuple, list) else [value]
        if name != "params" and parts and all(isinstance(part, int | float) for part in parts):
            settings[name] = float(parts[0]) if len(parts) == 1 else tuple(map(float, parts))
    return settings
