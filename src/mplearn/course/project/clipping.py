"""Explain gradients that are right but for a factor, in a run that clips."""

from __future__ import annotations

import math
from collections.abc import Iterator

from mplearn.checking.report import UNKNOWN, Explanation
from mplearn.checking.verifying.pairing import Pairing
from mplearn.course.project.milestones import LaunchPlan
from mplearn.course.project.workload import TinyWorkload

_ONCE = "Every element of the gradient must count exactly once in the norm (lessons 06 and 13)."
_CLOSE = 2e-5


def wrong_clipping(
    workload: TinyWorkload, launch: LaunchPlan, pairing: Pairing, step: int
) -> Explanation | None:
    _, model = workload.train(range(1, step))
    model.zero_grad()
    workload.loss(model, step).backward()
    grads = {name: p.grad.double().flatten() for name, p in model.named_parameters()}
    factors: dict[int, list[float]] = {}
    for whole in pairing.trained:
        for history, mine, where in pairing.holdings[whole]:
            found, raw = history.gradient(step)[mine], grads[whole.name][where]
            factor = float(found @ raw / (raw @ raw))
            if raw.any() and not (found - factor * raw).norm() <= 1e-3 * found.norm():
                return None
            factors.setdefault(history.rank, []).extend([factor] * bool(raw.any()))
    if any(max(some) > 1.001 * min(some) or min(some) <= 0 for some in factors.values()):
        return None
    by_rank = [sum(some) / len(some) for some in factors.values()]
    squares = {name: float(grad @ grad) for name, grad in grads.items()}
    norm, limit, factor = math.sqrt(sum(squares.values())), workload.max_norm, by_rank[0]
    said = (
        f"their norm is {norm:.4f} and the limit is {limit}, but they are scaled by {factor:.4f}."
    )
    kind = "scaled_gradient"
    if max(by_rank) > 1.001 * min(by_rank):
        said = f"the ranks scale them by factors from {min(by_rank):.3f} to {max(by_rank):.3f}."
        advice = (
            "They clip by different norms. Add up the squares over every axis that shards the "
            f"gradient: TP, PP, and under ZeRO or FSDP also DP. {_ONCE}"
        )
        return Explanation("clip_local_norm", said, advice, kind)
    if math.isclose(factor, 1, rel_tol=1e-4):
        advice = "Nothing is clipped. Either the clipping is missing, or its norm is far too small."
        return Explanation("clip_missing", said, advice, kind)
    if norm < limit and math.isclose(factor, limit / norm, rel_tol=1e-4):
        advice = (
            "A gradient whose norm is under the limit must stay as it is. Clamp the factor to 1."
        )
        return Explanation("clip_scales_up", said, advice, kind)
    for explanation, used in _suspects(squares, launch):
        if math.isclose(factor, limit / (math.sqrt(used) + 1e-6), rel_tol=_CLOSE):
            return explanation._replace(evidence=said, kind=kind)
    if step == 1:  # one device does not clip this step, so the loss may have the wrong scale
        return None
    return Explanation(
        UNKNOWN, said, f"That would fit a norm of {limit / factor:.4f}. {_ONCE}", kind
    )


def _suspects(squares: dict[str, float], launch: LaunchPlan) -> Iterator[tuple[Explanation, float]]:
    """Each with the square of the norm that it would give."""
    total, t = sum(squares.values()), launch.tp
    norms = sum(square for name, square in squares.items() if "norm" in name)
    tied = squares["embed_tokens.weight"] * (launch.is_tied and launch.pp > 1)
    repeats = {
        "the norms' weights once for each TP rank": (t - 1) * norms,
        "the tied embedding on both stages that have it": tied,
    }
    if all(repeats.values()):
        repeats[", and ".join(repeats)] = sum(repeats.values())
    for n in {launch.dp, launch.cp, launch.dp * launch.cp}:
        repeats[f"every gradient {n} times, once for each of {n} replicas"] = (n - 1) * total
    for what, extra in repeats.items():
        if extra:
            advice = f"The norm counts {what}. {_ONCE}"
            yield Explanation("clip_norm_repeats_replicas", "", advice), total + extra
    advice = f"The norm leaves out the norms' weights. {_ONCE}"
    yield Explanation("clip_norm_omits_replicas", "", advice), total - norms
    advice = "That is the sum of the squares. The norm is its square root."
    yield Explanation("clip_squared_norm", "", advice), total**2
    for n in {t, launch.pp, launch.dp, launch.ranks} - {1}:
        advice = f"The squares are divided by {n}, but they belong to different shards."
        yield Explanation("clip_mean_of_squares", "", f"{advice} {_ONCE}"), total / n
