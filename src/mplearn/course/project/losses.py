"""Read the losses that a script prints, and explain a wrong loss after a right forward pass."""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mplearn.checking.report import Explanation
from mplearn.checking.verifying.pairing import Pairing
from mplearn.course.project.milestones import LaunchPlan
from mplearn.course.project.workload import IGNORED, TinyWorkload

Printed = dict[int, list[float]]  # by step

_LINE = re.compile(
    r"(?i)\bstep\W*(\d+)\b.*?\bloss[\s:=]*(?:tensor\()?(-?\d+\.?\d*(?:e-?\d+)?|nan|inf)"
)
_TOLERANCE = 1e-3
# Adam moves a weight whose gradient is near 0 by ±lr, and rounding decides which. Later losses show it.
AFTER_A_STEP = 0.02
_GLOBAL_COUNT = (
    "Sum each part's losses, and divide by the number of targets in the whole global batch. Then add "
    "the gradients up (lessons 03 and 08)."
)
_NO_TARGET = f"One sequence has no target, and a mean over no tokens is 0/0. {_GLOBAL_COUNT}"


def printed_losses(output: str) -> Printed:
    losses = defaultdict(list)
    for step, loss in _LINE.findall(output):
        losses[int(step)].append(float(loss))
    return dict(losses)


def is_printed(loss: float, printed: Sequence[float], tolerance: float = _TOLERANCE) -> bool:
    """Any of a step's lines may have it, so that a line for debugging does no harm."""
    return any(abs(each - loss) <= tolerance for each in printed)


def misprinted(expected: Printed, printed: Printed, launch: LaunchPlan) -> Explanation | None:
    """For a run whose weights are right."""
    for step, (loss,) in expected.items():
        if step not in printed:
            said = f"step {step}'s is not printed."
            advice = f"After each step, print a line such as `step {step} loss {loss:.4f}`."
            return Explanation("loss_not_printed", said, advice, "interface")
        if not is_printed(loss, printed[step], _TOLERANCE if step == 1 else AFTER_A_STEP):
            said = f"step {step}'s is {printed[step][0]:.4f}, and {loss:.4f} on one device."
            if math.isnan(printed[step][0]) and launch.has_empty_row:
                return Explanation("mean_of_no_tokens", said, _NO_TARGET)
            advice = (
                "The weights are right, so only the printed number is wrong. It must be the mean over "
                "the global batch. Each DP or CP rank has a part of that, the TP ranks all have the "
                "same, and in a pipeline only the last stage has any."
            )
            return Explanation("wrong_printed_loss", said, advice)
    return None


@torch.no_grad()
def wrong_cross_entropy(
    workload: TinyWorkload, launch: LaunchPlan, printed: Printed
) -> Explanation | None:
    tokens, labels = workload.batch(1)
    logits, labels = workload.model()(tokens).flatten(0, 1), labels.flatten()
    right = float(F.cross_entropy(logits, labels))
    if not (losses := printed.get(1)) or is_printed(right, losses):
        return None
    said = f"step 1's loss is {losses[0]:.4f}, and {right:.4f} on one device."
    if math.isnan(losses[0]) and launch.has_empty_row:
        return Explanation("mean_of_no_tokens", said, _NO_TARGET)
    for explanation, loss in (
        _cross_entropy_suspects(logits, labels, launch.tp) if launch.tp > 1 else ()
    ):
        if is_printed(float(loss), losses, 1e-4):
            return explanation._replace(evidence=said)
    return None


def _cross_entropy_suspects(
    logits: Tensor, labels: Tensor, t: int
) -> Iterator[tuple[Explanation, Tensor]]:
    counts, vocab = labels != IGNORED, logits.size(1)
    target, lse = logits.gather(1, labels.clamp(min=0)[:, None])[:, 0], logits.logsumexp(1)
    advice = (
        "The rows that pad the vocabulary have a logit of 0, and take part in the softmax. Set their "
        "logits to −inf (lesson 06)."
    )
    for multiple in t, 8 * t, 64 * t, 128 * t:
        padded = (lse.exp() + -vocab % multiple).log()
        yield (
            Explanation("vocabulary_padding_in_softmax", "", advice),
            (padded - target)[counts].mean(),
        )
    advice = "A token whose label is −100 has no target in any shard, but its log Σ exp is counted."
    ignored = Explanation("ignored_tokens_in_loss", "", advice)
    for otherwise, divisor in itertools.product(
        (0 * lse, logits.amax(1)), (int(counts.sum()), len(counts))
    ):
        yield ignored, (lse - target.where(counts, otherwise)).sum() / divisor
    for shards in logits.tensor_split(t, 1), logits.chunk(t, 1):
        owner = torch.cat([torch.full([shard.size(1)], r) for r, shard in enumerate(shards)])
        owner = owner[labels.clamp(min=0)]
        tops = torch.stack([shard.amax(1) for shard in shards], 1)
        sums = torch.stack([shard.logsumexp(1) for shard in shards], 1)
        advice = (
            "Each rank subtracts its own largest logit, so their sums of exp cannot be added. "
            "All-reduce the maximum first (lesson 06)."
        )
        total = (sums - tops).logsumexp(1)
        for shift in tops.gather(1, owner[:, None])[:, 0], tops[:, 0]:
            yield (
                Explanation("local_softmax_max", "", advice),
                (total + shift - target)[counts].mean(),
            )
        advice = "Σ exp covers only this rank's shard of the vocabulary. Sum it with g (lesson 06)."
        yield Explanation("local_softmax_sum", "", advice), (sums[:, 0] - target)[counts].mean()
        advice = "Only one rank has a token's target logit, and the others have 0. Sum it with g."
        own = target.where(owner == 0, 0), target.where(owner == 0, logits.amax(1))
        for each in own:
            yield Explanation("target_logit_not_summed", "", advice), (lse - each)[counts].mean()


def wrong_weighting(
    workload: TinyWorkload, launch: LaunchPlan, pairing: Pairing
) -> Explanation | None:
    """The tokens' weights in the loss, as the first step's gradient shows them."""
    weights = _token_weights(workload, pairing)
    if weights is None:
        return None
    tokens = launch.batch * launch.seq
    share = weights * len(weights)  # 1 on one device
    if share.max() - share.min() < 0.01 * share.max():
        if not math.isclose(1 / weights.mean(), tokens, rel_tol=1e-3):
            return None
        said = f"it is divided by all {tokens} tokens, but {len(weights)} have a target."
        return Explanation("padding_in_token_count", said, _GLOBAL_COUNT, "wrong_gradient")
    least, most = share.min().abs(), share.max()
    said = f"a token counts from {least:.2f} to {most:.2f} times as much as on one device."
    if share.min() < 0.01 * share.max():
        if launch.microbatches == 1:
            return None
        advice = (
            f"{int((share < 0.01 * share.max()).sum())} of the {len(share)} targets add nothing to the "
            "gradient. Each microbatch needs a backward pass, and `zero_grad` goes before the first."
        )
        return Explanation("accumulated_gradient_lost", said, advice, "wrong_gradient")
    # In a mean of means, the tokens of each part have the same total weight.
    ordered = weights.sort().values
    edges = (ordered[1:] / ordered[:-1] > 1.005).nonzero().flatten() + 1
    totals = torch.stack([part.sum() for part in ordered.tensor_split(edges)])
    if not torch.allclose(totals / totals.min(), (totals / totals.min()).round(), atol=0.01):
        return Explanation("wrong_loss_weights", said, _GLOBAL_COUNT, "wrong_gradient")
    is_sum, in_microbatches = totals.sum() > 1.5, launch.microbatches > 1
    parts = "microbatch" if in_microbatches else "rank"
    advice = (
        f"Each {parts} takes the mean over its own targets, and the means are "
        f"{'added' if is_sum else 'averaged'}. But their counts differ. {_GLOBAL_COUNT}"
    )
    if in_microbatches:
        cause = "sum_of_microbatch_means" if is_sum else "mean_of_microbatch_means"
    else:
        cause = "sum_of_rank_means" if is_sum else "mean_of_rank_means"
    return Explanation(cause, said, advice, "wrong_gradient")


def _token_weights(workload: TinyWorkload, pairing: Pairing) -> Tensor | None:
    """The last `down_proj`'s gradient is Σ weight · ∇y ⊗ x over the tokens. Solve for the weights."""
    model, (tokens, labels) = workload.model().double(), workload.batch(1)
    name = f"layers.{len(model.layers) - 1}.mlp.down_proj"
    calls: list[Tensor] = []
    model.get_submodule(name).register_forward_hook(lambda _, args, y: calls.extend([args[0], y]))
    loss = F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten(), reduction="sum")
    x, grad_y = calls[0].detach()[labels != IGNORED], torch.autograd.grad(loss, calls[1])[0]
    terms = (grad_y[labels != IGNORED][:, :, None] * x[:, None]).flatten(1)
    whole = next(each for each in pairing.trained if each.name == f"{name}.weight")
    found = torch.full([terms.size(1)], torch.nan, dtype=torch.float64)
    for history, mine, where in pairing.holdings[whole]:
        gradient, earlier = history.gradient(1)[mine], found[where]
        if ((gradient - earlier).abs() > 1e-3 * gradient.abs().max()).any():
            return None  # the replicas disagree, which `verify` explains
        found[where] = gradient
    if not found.isfinite().all():
        return None
    weights = torch.linalg.lstsq(terms.T, found[:, None]).solution[:, 0]
    return weights if (weights @ terms - found).norm() < 1e-3 * found.norm() else None
