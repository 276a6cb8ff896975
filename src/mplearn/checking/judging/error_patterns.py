"""When a tensor is wrong, test the usual explanations, and give one only if the numbers fit it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from mplearn.checking.judging.tensor_diff import Comparison, Explanation, format_by_rank
from mplearn.checking.report import Finding
from mplearn.wording import format_numbers, format_ranks

UNEXPLAINED = "None of the usual mistakes fits these numbers."


def explain_gradient(comparison: Comparison) -> Finding | None:
    if not comparison.wrong:
        return None
    tests = (_untied, _missing_gradient, _scaled_gradient, _partial_gradient, _misplaced)
    explanation = next(filter(None, (test(comparison) for test in tests)), None)
    advice = f"{UNEXPLAINED} Check backward, one collective at a time."
    if not explanation and comparison.disagree:
        advice = f"It should be the same on every rank that has it, and is not. {advice}"
    return comparison.finding(explanation or ("wrong_gradient", _where_wrong(comparison), advice))


def explain_output(
    comparison: Comparison, *more_tests: Callable[[Comparison], Explanation | None]
) -> Finding | None:
    if not comparison.wrong:
        return None
    tests = (*more_tests, _scaled_output, _partial_output, _misplaced, _replicas_differ)
    explanation = next(filter(None, (test(comparison) for test in tests)), None)
    advice = f"{UNEXPLAINED} Print each step beside the whole one's."
    return comparison.finding(explanation or ("wrong_output", _where_wrong(comparison), advice))


def _untied(c: Comparison) -> Explanation | None:
    for rank in {claim.rank for claim in c.wrong}:
        mine = [claim for claim in c.claims if claim.rank == rank]
        if len(mine) == 1 or torch.cat([claim.where for claim in mine]).bincount().max() == 1:
            return None
        if not _adds_up(replace(c, claims=mine)):
            return None
    return (
        "partial_gradient",
        f"partial: held twice on {c.who}, and the copies' gradients add up to it.",
        "The reference uses one parameter in several places, and here the tie is broken. Make the "
        "shard once, and use that one `nn.Parameter` in each place.",
    )


def _missing_gradient(c: Comparison) -> Explanation | None:
    if any(claim.values.any() for claim in c.wrong):
        return None
    if len(c.wrong) < len(c.claims) and c.close(c.total, c.flat):
        advice = "The whole gradient ends up on other ranks, but each holder needs it. Share it."
    else:
        advice = (
            "Backward never gets here. Autograd does not see through `.detach()`, `.data` or a plain "
            "`torch.distributed` call: give the collective a backward of its own (lesson 03)."
        )
    return "missing_gradient", f"missing: None or zero on {c.who}.", advice


def common_factor(c: Comparison) -> float | None:
    values = torch.cat([claim.values for claim in c.wrong])
    expected = torch.cat([c.flat[claim.where] for claim in c.wrong])
    if c.close(expected, torch.zeros_like(expected)):
        return None
    factor = float(values @ expected / (expected @ expected))
    # One element is any other times some factor, so there only a telling factor is evidence.
    telling = any(abs(factor / known - 1) < 1e-5 for known in (c.ranks, 1 / c.ranks))
    fits = abs(factor) > 1e-9 and abs(factor - 1) > 1e-3 and c.close(values / factor, expected)
    return factor if fits and (telling or expected.unique().numel() > 1) else None


def _describe_factor(factor: float, c: Comparison) -> tuple[str, int]:
    """The evidence, and 1 if the factor is the number of ranks, -1 for its inverse, else 0."""
    where = "" if len(c.wrong) == len(c.claims) else f" on {c.who}"
    if abs(factor / c.ranks - 1) < 1e-5:
        return f"{c.ranks} times too large{where}, and {c.ranks} is the number of ranks.", 1
    if abs(factor * c.ranks - 1) < 1e-5:
        return f"{c.ranks} times too small{where}, and {c.ranks} is the number of ranks.", -1
    return f"{factor:.4g} times the right values{where}.", 0


def _scaled_gradient(c: Comparison) -> Explanation | None:
    if (factor := common_factor(c)) is None:
        return None
    evidence, direction = _describe_factor(factor, c)
    # DDP and FSDP average, which is right for a mean loss and not for the sum that `compare` takes.
    mean = ""
    if c.loss_is_summed:
        mean = (
            " The loss here is a sum over all the ranks' outputs. If yours is a mean, as DDP expects, "
            'have the reference return it, and pass `output=Partial("avg")`.'
        )
    too_large = (
        "The whole loss is the mean of the ranks' losses, so its gradient is the mean of theirs. "
        "Divide the sum by the number of ranks (lesson 03)."
        if c.loss_is_averaged
        else "Something sums over ranks what should count once. Where every rank goes on to the "
        "same loss, each already has the whole gradient, and backward must not add them up "
        "(lesson 03)."
    )
    advice = {
        1: too_large,
        -1: "Something divides by the number of ranks, or averages where it should sum." + mean,
        0: "Look for a mean over the wrong count, or a term that is counted more than once.",
    }[direction]
    return "scaled_gradient", f"scaled: {evidence}", advice


def _adds_up(c: Comparison, factor: float = 1.0) -> bool:
    held = torch.cat([claim.where for claim in c.claims])
    return c.close(c.total[held] * factor, c.flat[held])


def _partial_gradient(c: Comparison) -> Explanation | None:
    holders = len({claim.rank for claim in c.claims})
    if _adds_up(c):
        return (
            "partial_gradient",
            f"partial: no rank has it, but the {holders} add up to it.",
            "Each rank used this tensor for its own part of the work, and so found one term of its "
            "gradient. Something must sum the terms in backward (lesson 03).",
        )
    if _adds_up(c, 1 / holders):
        return (
            "partial_gradient",
            f"partial: no rank has it, but it is the mean of the {holders}.",
            "Each rank found the gradient of its own part of the loss. Something must average "
            "them (lesson 03).",
        )
    return None


def _partial_output(c: Comparison) -> Explanation | None:
    if not _adds_up(c):
        return None
    return (
        "wrong_output",
        f"partial: no rank has it, but the {len(c.claims)} add up to it.",
        "Each rank computed one term of the output. Something must sum the terms over the ranks.",
    )


def _scaled_output(c: Comparison) -> Explanation | None:
    if (factor := common_factor(c)) is None:
        return None
    evidence, direction = _describe_factor(factor, c)
    advice = {
        1: "Something is summed over the ranks that should count once, or be averaged.",
        -1: "Something divides by the number of ranks, or averages where it should sum.",
        0: "Look for a division by the wrong count, or a term that is counted more than once.",
    }[direction]
    return "wrong_output", f"scaled: {evidence}", advice


def _misplaced(c: Comparison) -> Explanation | None:
    """Whether the wrong values are right ones from elsewhere in the tensor."""
    ordered, order = c.flat.sort()
    slack = 1e-11 * c.scale  # far tighter than usual, or a large tensor would hold any value
    sources = []
    for claim in c.wrong:
        values = claim.values[c.errors(claim.values, c.flat[claim.where])]
        nearest = torch.searchsorted(ordered, values - slack).clamp(max=len(ordered) - 1)
        if not (((ordered[nearest] - values).abs() <= slack).all() and values.any()):
            return None
        sources.append(order[nearest])
    first = c.wrong[0]
    owners = [claim.rank for claim in c.claims if torch.isin(sources[0], claim.where).all()]
    if owners and first.rank not in owners:
        return (
            "wrong_slice",
            f"wrong slice: rank {first.rank} has the values that belong to {format_ranks(owners)}.",
            "Each rank must take its own piece. Its place is `dist.get_rank(group)`, which in a "
            "subgroup differs from `dist.get_rank()`.",
        )
    return (
        "wrong_slice",
        f"misplaced: on {c.who} the values are right ones, but in the wrong places.",
        "Check the order in which pieces are cut and joined, and along which dimension.",
    )


def _replicas_differ(c: Comparison) -> Explanation | None:
    if not c.disagree:
        return None
    evidence = f"differs between ranks, and is {_where_wrong(c)}"
    advice = (
        "It should be the same on every rank. So something in it comes from a rank's own shard "
        "alone, and is never combined over the ranks"
    )
    if c.expected.dim() == 0:
        losses = format_by_rank([x.rank for x in c.claims], [float(x.values) for x in c.claims])
        evidence = f"the ranks report different losses ({losses}; one device has {c.flat[0]:.4g})."
        advice += ": a maximum, a sum or a mean over the local vocabulary or tokens, for example"
    if _adds_up(c, 1 / len(c.claims)):
        advice += ". The mean of the ranks' values is right"
    return "wrong_output", evidence, f"{advice}."


def _where_wrong(c: Comparison) -> str:
    errors = torch.zeros(c.flat.numel(), dtype=torch.bool)
    for claim in c.wrong:
        errors[claim.where[c.errors(claim.values, c.flat[claim.where])]] = True
    worst = max(float((claim.values - c.flat[claim.where]).abs().max()) for claim in c.wrong)
    finite = all(claim.values.isfinite().all() for claim in c.wrong)
    size = f"by up to {worst:.2g}" if finite else "with NaN or infinity"
    indices = errors.view(c.expected.shape).nonzero().T
    spans = [
        ":" if len(along.unique()) == length else format_numbers(along.tolist()).replace(", ", " ")
        for along, length in zip(indices, c.expected.shape)
    ]
    if set(spans) <= {":"}:
        return f"wrong on {c.who}, {size}."
    return f"wrong on {c.who}, {size}, only at [{', '.join(spans)}]."
