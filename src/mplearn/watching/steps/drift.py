"""Replicas of a parameter that do not stay equal."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from mplearn.tracing.hazards import Hazard
from mplearn.tracing.locations import Location
from mplearn.watching.steps.history import WRONG_EVERYWHERE, History, Weight
from mplearn.watching.steps.links import Links
from mplearn.watching.steps.replicas import RankPair, common_steps
from mplearn.watching.steps.samples import are_proportional, gap, largest
from mplearn.wording import count, format_ranks

_ROUNDING = 1e-5  # of the largest gradient
_VISIBLE = 1e-3  # of how far the parameter has moved


@dataclass
class Drift:
    a: Weight
    b: Weight
    equal_at: int  # the last step that was looked at and left them equal
    step: int
    relation: str = ""
    evidence: str = ""


def find_drifts(histories: dict[int, History], links: Links) -> list[Drift]:
    pairs: dict[tuple[int, int], RankPair] = {}
    drifts = []
    for a, b in _candidates(histories, links):
        if drift := _first_difference(a, b):
            if (a.rank, b.rank) not in pairs:
                pairs[a.rank, b.rank] = RankPair(histories[a.rank], histories[b.rank], links)
            pair = pairs[a.rank, b.rank]
            drift.relation, drift.evidence = pair.relation, pair.why_replicas(a, b) or ""
            history = histories[a.rank]
            if drift.evidence and not (
                _is_averaged(drift, history) or _is_rounding(drift, history)
            ):
                drifts.append(drift)
    return drifts


def _candidates(histories: dict[int, History], links: Links) -> Iterator[tuple[Weight, Weight]]:
    """Each weight is compared with the first of its kind only, since there may be 1,000 ranks."""
    firsts: dict[tuple[Any, ...], Weight] = {}
    for rank, history in sorted(histories.items()):
        place = links.place(rank)
        teams = [
            (t, t.of(rank)[0])
            for t in (links.tensor, links.all_to_all, links.stages)
            if len(t.of(rank)) > 1
        ]
        for weight in history.weights:
            key, start = weight.key, weight.start
            kinds: list[tuple[Any, ...]] = [
                (key, place),
                (key, place, start),
                (key, weight.replicas[:1]),
            ]
            kinds += [(key, *team) for team in teams]
            kinds.append((weight.shape, start, links.stages.of(rank)[0]))  # under another name
            for first in dict.fromkeys(firsts.setdefault(kind, weight) for kind in kinds):
                is_tied = first.key != key and links.relation(first.rank, rank) == "pipeline"
                if first.rank != rank and (first.key == key or is_tied):
                    yield first, weight


def _first_difference(a: Weight, b: Weight) -> Drift | None:
    if a.last == b.last != b"":
        return None
    equal_at = 0
    for step in common_steps(a, b):
        x, y = a.looks[step], b.looks[step]
        if not (x.after and len(x.before) == len(x.after) == len(y.before) == len(y.after)):
            return None
        if x.after != y.after:
            return Drift(a, b, equal_at, step)
        equal_at = step
    if (
        equal_at
        and len(a.last) == len(b.last) == len(a.start)
        and a.steps.count == b.steps.count > equal_at
    ):
        return Drift(a, b, equal_at, a.steps.count)
    return None


def _is_averaged(drift: Drift, history: History) -> bool:
    """Local SGD averages the weights between steps, and ZeRO gathers them."""
    a, b = drift.a, drift.b
    equal_before = [s for s in common_steps(a, b) if a.looks[s].before == b.looks[s].before]
    if (
        a.declared_by == "DDP"
        and not history.may_send_weights
        and equal_before[-1:] == [drift.step]
    ):
        return False  # a step parted them, and whatever wrote them later was local, as a clamp is
    rewritten = max(a.steps.rewritten_after, b.steps.rewritten_after)
    if rewritten > drift.equal_at or (rewritten and a.steps.count != b.steps.count):
        return True
    # Federated learning trains a new copy in each round, and averages the copies.
    copies = (w for w in history.weights if w.key._replace(copy=0) == a.key._replace(copy=0))
    rounds = {weight.steps for weight in copies if weight.steps.line == a.steps.line}
    return len(rounds) > 1 or (a.steps.is_summed_at_the_end and not a.declared_by)


def _is_rounding(drift: Drift, history: History) -> bool:
    a, b, step = drift.a, drift.b, drift.step
    x, y = a.looks.get(step), b.looks.get(step)
    # Adam can turn the rounding of a gradient that should be zero into a whole step.
    if x and y and x.before == y.before and x.settings == y.settings and x.grad and y.grad:
        size = max(largest(w.looks[step].grad or b"") for w in history.weights if step in w.looks)
        noise = size * max(_ROUNDING, 2 * torch.finfo(a.key.dtype).eps)
        if 0 < gap(x.grad, y.grad) <= noise < math.inf:
            return True
    seen = [(a.looks[each].after, b.looks[each].after) for each in common_steps(a, b)]
    return all(
        gap(mine, theirs) <= _VISIBLE * gap(a.start, mine) < math.inf
        for mine, theirs in (*seen, (a.last, b.last))
        if len(mine) == len(theirs) == len(a.start)
    )


def drift_hazards(drifts: list[Drift]) -> Iterator[Hazard]:
    by_line: defaultdict[Location, list[Drift]] = defaultdict(list)
    for drift in drifts:
        by_line[drift.a.steps.line].append(drift)
    for line, found in by_line.items():
        first = min(found, key=lambda drift: (drift.step, drift.relation != "data"))
        a, b = first.a, first.b
        ranks = sorted({w.rank for d in found if d.a is a for w in (d.a, d.b)})
        also = f" (on rank {b.rank} it is {b})" if a.name != b.name else ""
        cause, fix = _cause(first)
        lines = [
            f"Replicas drift apart: {a}{also} differs on {format_ranks(ranks)} {_when(first)}.",
            f"{first.evidence}. So it should be equal there. {cause}".rstrip(),
        ]
        if others := list({d.a.key: d.a for d in found if d.a.key != a.key}.values()):
            named = ", ".join(map(str, others[:3])) + (" and more" if len(others) > 3 else "")
            lines.append(f"The same holds for {count(len(others), 'other parameter')}: {named}.")
        everyone = tuple(sorted({w.rank for drift in found for w in (drift.a, drift.b)}))
        fails_on = f"{WRONG_EVERYWHERE}: each rank trains a different model"
        yield Hazard("replica_drift", everyone, line, "\n".join(lines), fails_on, fix)


def _when(drift: Drift) -> str:
    x, y = drift.a.looks.get(drift.step), drift.b.looks.get(drift.step)
    was_equal = x and y and x.before == y.before
    if was_equal:
        return f"after step {drift.step}"
    if not x or not y or drift.step > drift.equal_at + 1:
        return f"by step {drift.step}. It was equal after step {drift.equal_at}"
    return f"before step {drift.step}"


def _cause(drift: Drift) -> tuple[str, str]:
    """What the step in which they first differ shows, and the fix."""
    a, b = drift.a, drift.b
    if a.start != b.start:
        fix = (
            "Give the replicas the same initial weights: use one seed, or broadcast them from one "
            "rank. If you load a checkpoint, load it on every rank."
        )
        return "The replicas were different from the start.", fix
    x, y = a.looks.get(drift.step), b.looks.get(drift.step)
    unknown = (
        "Give every replica the same gradient, the same optimizer settings and the same state."
    )
    if not x or not y:
        return "", unknown
    if x.before != y.before and drift.step == drift.equal_at + 1:
        cause = f"Code outside the optimizer changed it after step {drift.equal_at}."
        return cause, "Make that change on every rank, or broadcast the weights after it."
    if x.settings != y.settings:
        name = next(n for n in x.settings | y.settings if x.settings.get(n) != y.settings.get(n))
        cause = (
            f"The optimizer's `{name}` is {x.settings.get(name)} on rank {a.rank}, and "
            f"{y.settings.get(name)} on rank {b.rank}."
        )
        return cause, "Use the same settings on every rank, and step the scheduler on every rank."
    if x.before != y.before:
        return "", unknown
    if x.grad == y.grad:
        cause = "The gradients and the optimizer's settings were equal, but the updates were not."
        return cause, "Give every rank the same optimizer state. Load it on every rank."
    if x.grad and y.grad and are_proportional(x.grad, y.grad):
        ratio = largest(y.grad) / largest(x.grad)
        cause = f"On rank {b.rank} the gradient was {ratio:.4g} times that on rank {a.rank}."
        fix = (
            "Scale the gradients by the same factor on every rank. To clip them, all-reduce the "
            "norm first, so that it is the norm of the whole model."
        )
        return cause, fix
    return "Its gradients differed in that step.", _sum_the_gradients(drift)


def _sum_the_gradients(drift: Drift) -> str:
    if drift.a.declared_by == "DDP":
        return (
            "Let DDP average the gradients. Call the DDP wrapper, not `model.module`, and run the "
            "last forward and backward pass before each step outside `no_sync()`. After that, "
            "change the gradients in the same way on every rank."
        )
    fix = "Before the step, all-reduce this gradient over a group that has all of these ranks."
    if drift.a.declared_by == "DTensor":
        return f"{fix} If you use `to_local()`, pass it `grad_placements=[Partial()]`."
    if drift.relation == "tensor":
        return (
            f"{fix} If the ranks have the same tokens here, all-reduce the gradient of the input "
            "of each column-parallel layer instead."
        )
    if drift.relation == "data":
        return f"{fix} If they train separate copies on purpose, pass `--ignore replica_drift`."
    return fix
