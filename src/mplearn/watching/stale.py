"""An optimizer whose parameters the model no longer uses. One rank can see that alone."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from mplearn.tracing.hazards import Hazard
from mplearn.tracing.locations import Location, nearest_line
from mplearn.watching.history import WRONG_EVERYWHERE, Steps, Weight
from mplearn.watching.models import InUse, Models
from mplearn.watching.optimizers import OptimizerTrack
from mplearn.watching.samples import Sample, sample
from mplearn.wording import count

_KEPT_REPLACEMENTS = 256


@dataclass
class _Untrained:
    """A parameter in use, which has a gradient and is in no optimizer."""

    parameter: weakref.ref[Tensor]
    name: str
    values: Sample


@dataclass
class _Suspicion:
    step: int
    orphans: list[Weight]  # in the optimizer, and in no module that is called
    untrained: list[_Untrained]
    is_total: bool
    replaced_at: Location | None


class StaleOptimizers:
    """Both halves are needed: alone, an unused parameter or an untrained one may be intended."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._replaced: dict[int, tuple[weakref.ref[Tensor], Location]] = {}
        self._suspicions: dict[Steps, _Suspicion] = {}

    def replaced(self, module: nn.Module) -> None:
        if len(self._replaced) < _KEPT_REPLACEMENTS:
            line = nearest_line()
            self._replaced |= {id(p): (weakref.ref(p), line) for p in module.parameters()}

    def look(self, track: OptimizerTrack, tracks: list[OptimizerTrack]) -> None:
        """After a step that `track` has looked at."""
        self._drop_refuted(track)
        steps = track.steps
        held = [(p, w) for p, w in track.living() if p.requires_grad and steps.count in w.looks]
        idle = [(p, w) for p, w in held if _is_idle(w, steps.count)]
        if steps in self._suspicions or not idle:
            return
        in_use = self._models.in_use()
        orphans = [(p, w) for p, w in idle if id(p) not in in_use]
        untrained = [
            each
            for each in (in_use.values() if orphans else ())
            if each.parameter.is_leaf and each.parameter.grad is not None
            if not any(other.knows(each.parameter) for other in tracks)
        ]
        lines = [line for p, _ in orphans if (line := self._replaced_at(p))]
        is_total = len(idle) == len(held)
        if not is_total:  # so each new parameter must fit an old one
            fitting = {self._form(p, bool(self._replaced_at(p))) for p, _ in orphans}
            untrained = [
                u
                for u in untrained
                if fitting & {self._form(u.parameter, b) for b in (False, True)}
            ]
        if untrained:
            weights, line = [w for _, w in orphans], next(iter(lines), None)
            seen = list(map(_note, untrained))
            self._suspicions[steps] = _Suspicion(steps.count, weights, seen, is_total, line)

    def hazards(self) -> Iterator[Hazard]:
        self._drop_refuted(None)
        for steps, suspicion in self._suspicions.items():
            yield _hazard(steps, suspicion)

    @staticmethod
    def _form(parameter: Tensor, was_replaced: bool) -> tuple[object, ...]:
        """A new head may have another number of classes."""
        return was_replaced, parameter.ndim, *parameter.shape[was_replaced:]

    def _replaced_at(self, parameter: Tensor) -> Location | None:
        reference, line = self._replaced.get(id(parameter), (None, None))
        return line if reference and reference() is parameter else None

    def _drop_refuted(self, track: OptimizerTrack | None) -> None:
        for steps, suspicion in list(self._suspicions.items()):
            suspicion.orphans = [w for w in suspicion.orphans if _is_idle(w, max(w.looks))]
            suspicion.untrained = [u for u in suspicion.untrained if not _is_trained(u, track)]
            if not (suspicion.orphans and suspicion.untrained):
                del self._suspicions[steps]


def _is_idle(weight: Weight, step: int) -> bool:
    look = weight.looks[step]
    return look.grad is None and look.before == look.after


def _note(used: InUse) -> _Untrained:
    return _Untrained(weakref.ref(used.parameter), used.name, sample(used.parameter))


def _is_trained(seen: _Untrained, track: OptimizerTrack | None) -> bool:
    if (parameter := seen.parameter()) is None:
        return False
    return bool(track and track.knows(parameter)) or sample(parameter) not in (b"", seen.values)


def _hazard(steps: Steps, suspicion: _Suspicion) -> Hazard:
    first, *others = suspicion.untrained
    named = f"`{first.name}`" + (f" and {count(len(others), 'other parameter')}" if others else "")
    orphans = count(len(suspicion.orphans), "parameter")
    headline = (
        "This optimizer's step() changes none of the weights in use."
        if suspicion.is_total
        else "This optimizer's step() does not change some of the weights in use."
    )
    lines = [
        headline,
        f"At step {suspicion.step}, the model has gradients for {named}, but no optimizer has "
        f"{'them' if others else 'it'}. This optimizer has {orphans} "
        "that the model does not use. It was made at:",
        f"  {steps.made_at.with_source()}",
    ]
    if suspicion.replaced_at:
        lines += [
            "A module was replaced after that, at:",
            f"  {suspicion.replaced_at.with_source()}",
        ]
    fix = (
        "Make the optimizer last, after everything that replaces parameters: `fully_shard`, FSDP, "
        "`parallelize_module`, `to_empty`, `load_state_dict(assign=True)`, `deepcopy` or a new layer."
    )
    fails_on = f"{WRONG_EVERYWHERE}: these weights are never trained"
    return Hazard("stale_optimizer", (steps.rank,), steps.line, "\n".join(lines), fails_on, fix)
