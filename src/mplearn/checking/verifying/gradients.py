"""Explain one step's gradients with `compare`'s diagnoses, on any mesh and after clipping."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from mplearn.checking.judging.error_patterns import UNEXPLAINED, explain_gradient
from mplearn.checking.judging.ownership import Claim
from mplearn.checking.judging.tensor_diff import Comparison, format_by_rank, largest
from mplearn.checking.report import UNKNOWN, Explanation, Finding
from mplearn.wording import format_ranks

_GLOBAL_NORM = (
    "Clip by the global norm: all-reduce the shards' sums of squares, and count each replicated "
    "parameter once (lesson 06)."
)


class _Degree(NamedTuple):
    """A number of ranks by which a gradient may be off."""

    size: int
    meaning: str
    is_averaged: bool  # the loss is the mean over these ranks


def explain_gradients(
    comparisons: Sequence[Comparison], replicas: int | None
) -> list[Finding | None]:
    """One for each. `replicas` is the number of different batches that the ranks read, if known."""
    degrees = _degrees(comparisons, replicas)
    findings = [_explain(comparison, degrees) for comparison in comparisons]
    last_layer = comparisons[0].name.rsplit(".", 2)[0]
    at_the_end = [c for c in comparisons if c.name.rsplit(".", 2)[0] == last_layer]
    if all(not c.wrong and largest(c.flat) for c in at_the_end):
        findings = [_in_backward(f, c) for f, c in zip(findings, comparisons)]
    factors = _factors(comparisons)
    is_telling = any(
        f and f.cause in ("sum_instead_of_mean", "mean_instead_of_sum") for f in findings
    )
    if len(comparisons) < 2 or not factors or is_telling:
        return findings
    # Clipping turns one wrong gradient, or a wrong norm, into a wrong factor on all of them.
    rest = [_explain(_divided(comparison, factors), degrees) for comparison in comparisons]
    scaled = f"scaled by {format_by_rank(list(factors), list(factors.values()))}"
    if named := [finding for finding in rest if finding and finding.cause != UNKNOWN]:
        said = f" All gradients are also {scaled}, as they would be if they are clipped."
        # Clipping gives no whole factor. Extra all-reduces do, and a larger one in each layer.
        is_few = len(named) <= len(rest) / 2 and not _are_whole(factors)
        return [f and replace(f, advice=f.advice + said) for f in rest] if is_few else findings
    if any(rest):
        return findings
    explanation = _common_factor(comparisons, factors, f"every gradient is {scaled}.")
    if explanation is None:
        return findings
    return [finding and explanation.instead_of(finding) for finding in findings]


def _degrees(comparisons: Sequence[Comparison], replicas: int | None) -> list[_Degree]:
    # A wrong mean over the replicas spoils every gradient. An extra all-reduce spares the last layer's.
    ranks, are_all_wrong = comparisons[0].ranks, all(c.wrong for c in comparisons)
    if replicas is None:
        # An expert has no replica to be all-reduced with, and gets a part of every rank's loss.
        wrong = [c for c in comparisons if c.wrong]
        are_experts = not comparisons[-1].wrong and all(len(c.claims) == 1 for c in wrong)
        return [_Degree(ranks, "the number of ranks", are_all_wrong or are_experts)]
    within = _Degree(ranks // replicas, "the number of ranks that share a batch", False)
    across = _Degree(replicas, "the number of data-parallel replicas", True)
    axes = [across, within] if are_all_wrong else [within, across]
    everyone = _Degree(ranks, "the number of ranks", replicas > 1)
    return [everyone, *(axis for axis in axes if 1 < axis.size < ranks)]


def _explain(whole: Comparison, degrees: Sequence[_Degree]) -> Finding | None:
    if not whole.wrong:
        return None
    holders = [claim for claim in whole.claims if claim.where.equal(whole.wrong[0].where)]
    # On a mesh, ranks that agree count once: TP's partial sums are the same in each DP replica.
    distinct = [
        a for i, a in enumerate(holders) if not any(a.values.equal(b.values) for b in holders[:i])
    ]
    tries = [
        replace(whole, claims=claims, ranks=n, degree=degree, loss_is_averaged=is_averaged)
        for claims in (whole.claims, holders, distinct)
        for n, degree, is_averaged in degrees
    ]
    found = [finding for each in tries if (finding := explain_gradient(each))]
    best = min(
        found, key=lambda finding: (finding.cause == UNKNOWN, finding.cause == "wrong_scale")
    )
    if best.cause == UNKNOWN and (swapped := _swapped(whole)):
        best = swapped.instead_of(best)
    elif best.cause == UNKNOWN:
        best = replace(best, advice=_where_to_look(whole, degrees[0].is_averaged))
    return replace(best, ranks=tuple(sorted({claim.rank for claim in whole.wrong})))


def _swapped(c: Comparison) -> Explanation | None:
    first = c.wrong[0]
    others = [claim for claim in c.claims if len(claim.where) == len(first.where) > 1]
    owners = [claim.rank for claim in others if c.close(first.values, c.flat[claim.where])]
    if not owners:
        return None
    said = f"wrong slice: rank {first.rank} has the values that belong to {format_ranks(owners)}."
    advice = "Each rank must take the same shard of the gradient as it has of the parameter."
    return Explanation("wrong_shard", said, advice, "wrong_slice")


def _where_to_look(c: Comparison, is_data_parallel: bool) -> str:
    if c.disagree:
        return (
            "It should be the same on every rank that has it, and is not. Look for an all-reduce that "
            "is missing or is on the wrong group, and for ranks of one replica that read "
            "different data."
        )
    labels = (
        "the labels, and how the ranks' losses are weighted: a mean of their means is wrong if they "
        "have different numbers of tokens. Then check "
    )
    return (
        f"{UNEXPLAINED} Check {labels * is_data_parallel}the forward "
        "pass. `mplearn.compare` can find the first submodule that is wrong."
    )


def _in_backward(finding: Finding | None, c: Comparison) -> Finding | None:
    """For a step in which the last layer's gradient is right."""
    if finding is None or finding.cause != UNKNOWN or c.disagree:
        return finding
    advice = (
        f"{UNEXPLAINED} The last layer's gradient is right, so the forward pass and the loss "
        "probably are. Check backward from the loss down to this tensor: each collective needs a "
        "backward of its own. Then check how this gradient is reduced."
    )
    return replace(finding, advice=advice)


def _factors(comparisons: Sequence[Comparison]) -> dict[int, float]:
    """The factor by which most of each rank's gradients are off. Empty if that is 1 everywhere."""
    fits: dict[int, list[float]] = {}
    for c in comparisons:
        for claim in c.claims:
            expected = c.flat[claim.where]
            factor = float(claim.values @ expected / (expected @ expected))
            if (
                factor > 0
                and not c.close(expected, 0 * expected)
                and c.close(claim.values / factor, expected)
            ):
                fits.setdefault(claim.rank, []).append(factor)
    # Clipping spares no gradient, so one that is right rules it out on that rank.
    is_right = {
        rank: min(abs(f - 1) for f in fits[rank]) <= comparisons[0].tolerance for rank in fits
    }
    factors = {r: 1.0 if is_right[r] else statistics.median_low(fits[r]) for r in sorted(fits)}
    return {} if all(is_right.values()) else factors


def _divided(c: Comparison, factors: dict[int, float]) -> Comparison:
    return replace(
        c, claims=[Claim(x.rank, x.where, x.values / factors.get(x.rank, 1)) for x in c.claims]
    )


def _common_factor(
    comparisons: Sequence[Comparison], factors: dict[int, float], said: str
) -> Explanation | None:
    def norm(rank: int) -> float:
        return float(
            torch.cat([x.values for c in comparisons for x in c.claims if x.rank == rank]).norm()
        )

    tolerance = 10 * comparisons[0].tolerance
    whole = float(torch.cat([c.flat for c in comparisons]).norm())
    if max(factors.values()) - min(factors.values()) > tolerance * max(factors.values()):
        # Clipped alone, each rank's gradients have the norm that all of them should have together.
        if any(
            math.isclose(norm(rank), whole, rel_tol=tolerance) and factors[rank] > 1
            for rank in factors
        ):
            advice = f"Each rank clips by the norm of its own gradients. {_GLOBAL_NORM}"
            return Explanation("clip_local_norm", said, advice, "scaled_gradient")
    elif _are_whole(factors):
        return None
    advice = (
        "Look for a loss that is divided by the wrong count, or for clipping by the wrong norm. "
        + _GLOBAL_NORM
    )
    return Explanation("wrong_scale", said, advice, "scaled_gradient")


def _are_whole(factors: dict[int, float]) -> bool:
    numbers = (max(factor, 1 / factor) for factor in factors.values())
    return all(n > 1.5 and math.isclose(n, round(n), rel_tol=1e-3) for n in numbers)
