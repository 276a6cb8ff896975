"""The gradients were right until they were clipped: work out which norm each rank used."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mplearn.checking.judging.evidence import Evidence
from mplearn.checking.judging.ownership import Claim
from mplearn.checking.judging.tensor_diff import Explanation, format_by_rank, largest
from mplearn.checking.running.optimizer_steps import StepRecord, TrainingLoop, joined

_NEAR = 1e-4  # wide enough for the 1e-6 that clipping adds to a norm
_RULE = (
    "The norm is the whole model's: sum the shards' squares over the ranks, add each replicated "
    "parameter's once, take the root, and scale every gradient by the same factor."
)


def explain_clipping(
    evidence: Evidence,
    loop: TrainingLoop,
    step: StepRecord,
    before: Sequence[Claim],
    after: Sequence[Claim],
) -> Explanation:
    parameters = evidence.reference.parameters
    whole = joined(step.gradients, parameters)
    right = _factor(whole, joined(step.clipped, parameters))
    factors = [_factor(old.values, new.values) for old, new in zip(before, after)]
    # The limit as a share of the norm, found on gradients so large that any clip must bite.
    large = {name: 1e6 * g for name, g in step.gradients.items() if g is not None}
    share = _factor(whole, joined(loop.clip(evidence.reference, large), parameters))
    if right is None or share is None or not _near(min(1, share), right):
        advice = "They were right before it. Compare `before_step` with its one-device counterpart."
        return "wrong_gradient", "`before_step` leaves them unlike one device's.", advice
    if None in factors:
        return _uneven(evidence, before, after)
    used = [factor for factor in factors if factor is not None]
    ranks, norm = [claim.rank for claim in before], float(whole.norm())
    scaled = f"scaled by {format_by_rank(ranks, used)}, not by {right:.4g}."
    if all(_near(factor, 1) for factor in used):
        own = [float(claim.values.norm()) for claim in before]
        advice = (
            f"The whole norm is {norm:.4g}. Either nothing clips on the ranks, or the norm that they "
            f"use is under the limit. (Their own gradients' is {format_by_rank(ranks, own)}.) {_RULE}"
        )
        return "scaled_gradient", f"not clipped, where one device scales by {right:.4g}.", advice
    for order in (2.0, 1.0, math.inf):
        true = float(whole.norm(order))
        for cause, norms in _mistaken_norms(before, whole, order):
            limit = share * true
            if all(_near(f, limit / max(limit, n)) for f, n in zip(used, norms)):
                implied = (
                    f"a norm of {format_by_rank(ranks, norms)}, where the true one is {true:.4g}"
                )
                rule = _RULE if order == 2 else "Use the whole model's, with each element once."
                return "scaled_gradient", scaled, f"That is clipping by {implied}. {cause} {rule}"
    implied = format_by_rank(ranks, [share * norm / f if f else math.inf for f in used])
    advice = f"With the same limit, that implies a norm of {implied}, not {norm:.4g}. {_RULE}"
    return "scaled_gradient", scaled, advice


def _mistaken_norms(
    claims: Sequence[Claim], whole: Tensor, order: float
) -> Iterator[tuple[str, list[float]]]:
    def norm(values: Tensor) -> float:
        return float(values.norm(order)) if len(values) else 0.0

    n = len(claims)
    holders = torch.cat([claim.where for claim in claims]).bincount(minlength=len(whole))
    own = [norm(claim.values) for claim in claims]
    everything = norm(torch.cat([claim.values for claim in claims]))
    yield "Each rank used its local norm, of its own gradients only.", own
    alike = {
        f"Replicated parameters are counted {int(holders.max())} times, once by each rank that has "
        "them, so everything is over-clipped.": everything,
        "Replicated parameters are left out of the norm.": norm(whole[holders == 1]),
        "Sharded parameters are left out of the norm.": norm(whole[holders > 1]),
        "The ranks' norms are added up, where their squares should be.": sum(own),
        "It is the mean of the ranks' local norms.": sum(own) / n,
        "It is the largest of the ranks' local norms.": max(own),
        "The ranks' squares are averaged, where they should be summed.": everything / math.sqrt(n),
        "That is the norm's square: the root is missing.": norm(whole) ** 2,
    }
    for cause, value in alike.items():
        yield cause, [value] * n


def _uneven(evidence: Evidence, before: Sequence[Claim], after: Sequence[Claim]) -> Explanation:
    """Some rank did not scale all its gradients alike."""
    where, old, new = (
        torch.cat(parts)
        for parts in zip(*((a.where, a.values, b.values) for a, b in zip(before, after)))
    )
    untouched = (new == old) & (old != 0)
    rest = [
        (a.values[a.values != b.values], b.values[a.values != b.values])
        for a, b in zip(before, after)
    ]
    if untouched.any() and all(_factor(*pair) is not None for pair in rest):
        replicated = (where.bincount()[where[untouched]] > 1).all()
        which = "replicated parameters are" if replicated else "some parameters are"
        names = evidence.ownership.names_at(where[untouched])
        return "scaled_gradient", f"{which} left out of the clip: {names}.", _RULE
    return "wrong_gradient", "not all scaled by one factor, as one device's are.", _RULE


def _factor(before: Tensor, after: Tensor) -> float | None:
    if not before.any():
        return None if after.any() else 1.0
    factor = float(before @ after / (before @ before))
    return factor if largest(after - factor * before) <= 1e-6 * largest(after) else None


def _near(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_NEAR)
