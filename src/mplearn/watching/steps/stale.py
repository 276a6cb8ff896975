"""An optimizer whose parameters the model no longer uses. One rank can see that alone."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mplearn.torch_internals.operators import unobserved
from mplearn.tracing.hazards import Hazard
from mplearn.tracing.locations import Location, nearest_line
from mplearn.watching.steps.history import WRONG_EVERYWHERE, Steps, Weight
from mplearn.watching.steps.models import Models
from mplearn.watching.steps.optimizers import OptimizerTrack
from mplearn.watching.steps.samples import Sample, sample
from mplearn.wording import count

_KEPT_REPLACEMENTS = 256


@dataclass
class _Suspicion:
    step: int
    orphans: list[Weight]  # in the optimizer, and in no module that is called
    untrained: dict[int, tuple[str, Sample]]  # by id: in use, with a gradient, in no optimizer
    is_total: bool
    replaced_at: Location | None


class StaleOptimizers:
    """Both halves are needed: alone, an unused parameter or an untrained one may be intended."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._replaced: dict[tuple[int, torch.Size], Location] = {}  # by a parameter's id and shape
        self._suspicions: dict[Steps, _Suspicion] = {}

    def replaced(self, module: nn.Module) -> None:
        if len(self._replaced) < _KEPT_REPLACEMENTS:
            with unobserved():
                keys = [(id(parameter), parameter.size()) for parameter in module.parameters()]
            self._replaced |= dict.fromkeys(keys, nearest_line())

    def look(self, track: OptimizerTrack, tracks: list[OptimizerTrack]) -> None:
        """After a step that `track` has looked at."""
        self._drop_refuted(track.held)
        steps = track.steps
        held = [(p, w) for p, w in track.held.values() if p.requires_grad and w.looks]
        idle = [(p, w) for p, w in held if _is_idle(w)]
        if steps in self._suspicions or not idle:
            return
        in_use = self._models.in_use()
        orphans = {w: self._replaced.get((id(p), p.size())) for p, w in idle if id(p) not in in_use}
        is_total = len(idle) == len(held)
        untrained = {
            key: (name, sample(parameter))
            for key, (parameter, name, _) in (in_use.items() if orphans else ())
            if parameter.is_leaf and parameter.grad is not None
            if not any(key in other.held for other in tracks)
            if is_total or any(_fits(parameter, old, bool(line)) for old, line in orphans.items())
        }
        if untrained:
            line = next(filter(None, orphans.values()), None)
            self._suspicions[steps] = _Suspicion(steps.count, [*orphans], untrained, is_total, line)

    def hazards(self) -> Iterator[Hazard]:
        self._drop_refuted(())
        for steps, suspicion in self._suspicions.items():
            yield _hazard(steps, suspicion)

    def _drop_refuted(self, optimized: Container[int]) -> None:
        in_use = self._models.in_use() if self._suspicions else {}
        for steps, suspicion in list(self._suspicions.items()):
            suspicion.orphans = list(filter(_is_idle, suspicion.orphans))
            for key, (_, values) in list(suspicion.untrained.items()):
                has_moved = key in in_use and sample(in_use[key].parameter) not in (b"", values)
                if has_moved or key in optimized:
                    del suspicion.untrained[key]
            if not (suspicion.orphans and suspicion.untrained):
                del self._suspicions[steps]


def _is_idle(weight: Weight) -> bool:
    look = weight.looks[max(weight.looks)]
    return look.grad is None and look.before == look.after


def _fits(new: Tensor, old: Weight, was_replaced: bool) -> bool:
    """A new head may have another number of classes."""
    return new.ndim == len(old.shape) and new.shape[was_replaced:] == old.shape[was_replaced:]


def _hazard(steps: Steps, suspicion: _Suspicion) -> Hazard:
    (name, _), *others = suspicion.untrained.values()
    named = f"`{name}`" + (f" and {count(len(others), 'other parameter')}" if others else "")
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
