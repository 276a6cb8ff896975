"""Name the mistakes in answers to lesson 08's exercises."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from mplearn.checking import Case, Finding
from mplearn.course.advice import Advice, Adviser, Fix, is_unexplained, raised
from mplearn.course.exercises.gpipe_and_1f1b.models import Weighting, counted

Tensors = Sequence[Tensor]


def _over_microbatches(sums: Tensors, targets: Tensors) -> Any:
    return sum(sums) / len(sums)


def _over_all_places(sums: Tensors, targets: Tensors) -> Any:
    return sum(sums) / sum(map(Tensor.numel, targets))


def _means_by_size(sums: Tensors, targets: Tensors) -> Any:
    weighted = (s / counted(part).clamp(min=1) * len(part) for s, part in zip(sums, targets))
    return sum(weighted) / sum(map(len, targets))


# A mean of means, and a factor of the microbatch count, are named by the comparison itself.
_CAUSES: dict[str, tuple[Weighting, str]] = {
    "divided_by_microbatches": (
        _over_microbatches,
        "a sum that is divided by the number of microbatches, not of targets",
    ),
    "padding_in_token_count": (
        _over_all_places,
        "a sum that is divided by a count which includes the padding",
    ),
    "padding_in_microbatch_weights": (
        _means_by_size,
        "the microbatches' means weighted by their sizes, which include the padding",
    ),
}


def with_its_weighting(case: Case, rerun: Callable[[Weighting], Case]) -> Case:
    """If one device gets the ranks' numbers by weighting its microbatches wrongly, say how."""
    wrong = [f for f in case.findings if f.tensor == "output" or f.tensor.endswith(".grad")]
    if not wrong or wrong[0] is not case.findings[0] or "NaN" in wrong[0].evidence:
        return case
    gradients_are_wrong = any(finding.tensor != "output" for finding in wrong)
    for cause, (weighting, description) in _CAUSES.items():
        unlike = {finding.tensor for finding in rerun(weighting).findings}
        if gradients_are_wrong and unlike <= {"output"}:
            advice = (
                f"These are the gradients of {description}. Before its backward, divide each "
                "microbatch's summed loss by the number of targets that count in the whole batch."
            )
        elif not gradients_are_wrong and "output" not in unlike:
            advice = f"The gradients are right, but the loss that is returned is {description}."
        else:
            continue
        return replace(case, findings=[Advice(advice, cause).on(wrong[0]), *case.findings[1:]])
    return case


def everybody_sends_first(fix: str) -> Adviser:
    def adviser(case: Case, lead: Finding) -> Iterator[Advice]:
        events = [wait.event for wait in getattr(lead.error, "waits", ())]
        sends = {(event.rank, event.peer) for event in events if event.kind == "send"}
        if any((peer, rank) in sends for rank, peer in sends):
            yield Fix(f"Two ranks both send first, so neither receives. {fix}", cause="p2p_cycle")

    return adviser


def no_gradient_to_send(case: Case, lead: Finding) -> Iterator[Advice]:
    if raised(lead, "None") and raised(lead, ".grad"):
        yield Fix(
            "A received tensor gets a `.grad` only if you call `requires_grad_()` on it before the "
            "stage's forward. Keep that very tensor for each microbatch until its backward.",
            cause="missing_requires_grad",
        )


def gradients_do_not_add_up(case: Case, lead: Finding) -> Iterator[Advice]:
    if lead.kind == "wrong_gradient" and is_unexplained(lead):
        yield Advice(
            "The loss is right, so look at backward. Each microbatch's output must meet that "
            "microbatch's gradient, so all ranks must take them in one order. Their weights' "
            "gradients must add up, so nothing may clear them on the way."
        )


def empty_microbatch(case: Case, lead: Finding) -> Iterator[Advice]:
    if "NaN" in lead.evidence:
        yield Advice(
            "In this case one microbatch is all padding. Its mean is 0/0, and a weight of zero does "
            "not mend a NaN. Start from its sum.",
            cause="mean_of_no_tokens",
        )


def tied_mistake(case: Case, lead: Finding) -> Iterator[Advice]:
    if any(not wait.event.is_transfer for wait in getattr(lead.error, "waits", ())):
        yield Fix(
            "Every member of a group must take part in its collectives, and every rank of the "
            "world in `new_group`. The two ends need neither: they can send and receive."
        )
    if not lead.tensor.endswith("embedding.weight.grad"):
        return
    if lead.kind == "scaled_gradient" and len(case.parameter_bytes) == 1:
        advice = "On one rank there is one parameter, and autograd has added both terms already."
        yield Advice(advice, cause="extra_all_reduce")
    if lead.kind == "scaled_gradient":
        advice = "A parameter that is used twice gets the sum of the two terms, not their mean."
        yield Advice(advice, cause="mean_instead_of_sum")
    if lead.kind == "wrong_gradient" and len(lead.ranks) == 1:
        yield Advice(
            "One copy has the sum and the other does not, so a step would part them. Each must "
            "end with both terms, once: send your own term before you add the other to it.",
            cause="tied_gradient_summed_on_one_rank",
        )
