"""Lesson 12's exercises."""

from collections.abc import Iterator

from mplearn.checking import Case, Finding
from mplearn.checking.judging.budgets import PEAK
from mplearn.course.advice import Advice, Fix, raised
from mplearn.course.exercise import Exercise
from mplearn.course.exercises.data_parallel_and_zero import cases


def _mean_mistake(case: Case, lead: Finding) -> Iterator[Advice]:
    if lead.kind == "too_much_communication":
        yield Advice(
            f"{lead.advice}\nLet the microbatches' gradients add up in `.grad`, and then sum them "
            "over the ranks once, all in one bucket."
        )
    if raised(lead, "NoneType") and cases.PADDED in case.label:
        yield Fix(
            "A rank that runs no backward has `.grad` None, and must still take part in the sum. "
            "Let it contribute zeros.",
            cause="missing_gradient_not_zero_filled",
        )
    if lead.tensor == "output" and cases.PADDED in case.label:
        yield Advice(
            "Here some microbatches have no token that counts. Their mean is 0/0, which is NaN, and "
            "NaN times a weight of 0 is still NaN. Work with sums, or leave those microbatches out.",
            cause="mean_of_no_tokens",
        )
    if lead.tensor == "output" and len(case.findings) == 1 and lead.kind == "wrong_output":
        yield Advice(
            "The gradients are right. What is returned must be the whole batch's mean loss, the "
            "same on every rank: sum the ranks' weighted terms of it too."
        )


def _optimizer_mistake(case: Case, lead: Finding) -> Iterator[Advice]:
    if lead.kind == "too_much_communication":
        yield Advice(
            f"{lead.advice}\nA rank needs only its own piece of the summed gradient, and one call "
            "can carry all the parameters if they lie end to end."
        )
    if lead.kind != "wrong_update":
        return
    if lead.cause == "wrong_scale":
        yield Advice(
            "The loss is a sum over all the rows, so the ranks' gradients are summed, not averaged.",
            cause="mean_instead_of_sum",
        )
    kinds = {event.kind for events in case.trace.select(phase="step") for event in events}
    if not kinds & {"reduce_scatter", "all_reduce", "reduce", "all_to_all"}:
        yield Advice(
            "Nothing sums the gradients. Each rank's `.grad` comes from its own rows only, so a "
            "slice of it is one term of what the piece's owner needs.",
            cause="gradient_not_summed",
        )


def _zero3_mistake(case: Case, lead: Finding) -> Iterator[Advice]:
    kinds = {event.kind for events in case.trace.select(phase="backward") for event in events}
    sends_too_much = any(finding.tensor == "sent backward" for finding in case.findings)
    if lead.tensor in (PEAK, "sent backward") and sends_too_much and "all_reduce" in kinds:
        yield Advice(
            "An all-reduce gives every rank the whole gradient, and a rank needs only its piece. "
            "Half of that call would do. (And a slice of the whole keeps all of it in memory.)",
            cause="all_reduce_instead_of_reduce_scatter",
        )
    if lead.tensor == PEAK:
        yield Advice(
            "The values are right, but too many whole weights are alive at once. If `F.linear` or "
            "`@` is recorded with a gathered weight, autograd keeps that until backward, and so does "
            "`ctx` or `self` if you put it there. Keep only the piece, and gather again in backward. "
            "A gradient that is a slice of a whole one keeps all of that alive too."
        )
    if lead.kind == "wrong_gradient" and not kinds & {"reduce_scatter", "all_reduce"}:
        yield Advice(
            "Nothing sums the gradients. Every rank used the whole weight on its own tokens, so each "
            "has one term of every piece's gradient. Which collective takes partial to sharded?",
            cause="gradient_not_summed",
        )


EXERCISES = [
    Exercise(
        "mean_over_replicas", "backward_on_batch", cases.mean_cases, [_mean_mistake]
    ).with_hints(
        "The loss is the sum of every counted token's loss, over their number. Which of the two "
        "can be known before any forward pass?",
        "Divide each microbatch's summed loss by the count over all microbatches and all ranks. "
        "Then nothing is left to do but add: first in `.grad`, and then over the ranks.",
        "Count this rank's tokens, and all-reduce the count. For each microbatch, take the summed "
        "cross-entropy of the logits over that count, and call backward. Join all the gradients, "
        "all-reduce them once and put them back. All-reduce the loss too.",
    ),
    Exercise(
        "sharded_optimizer", "FlatShardedOptimizer", cases.optimizer_cases, [_optimizer_mistake]
    ).with_hints(
        "The inner optimizer treats each element on its own, so it does not care which "
        "parameter an element came from. What if the whole model were one vector?",
        "Give the inner optimizer one tensor: this rank's piece of that vector. The gradients, "
        "joined in the same order, are partial, and the piece needs its part of their sum.",
        "At the start, join the flattened parameters and keep a copy of your piece. In a step, "
        "join the gradients, reduce-scatter them into the piece's `.grad`, step, all-gather the "
        "pieces and copy each part into its parameter. `zero_grad` clears the model's gradients.",
    ),
    Exercise("zero3_linear", "Zero3Linear", cases.zero3_cases, [_zero3_mistake]).with_hints(
        "Start with lesson 03's `all_gather` and `F.linear`, and read the report. What does "
        "autograd keep from forward in order to find the input's gradient?",
        "Inside the forward of a `torch.autograd.Function` nothing is recorded, and you choose "
        "what is saved. Backward needs the whole weight too, but it can fetch it for itself.",
        "Forward: gather the weight and the bias, compute, and save only x and the weight's "
        "piece. Backward: gather the weight again for x's gradient, form the whole weight's and "
        "bias's gradients from this rank's tokens, and reduce-scatter them.",
    ),
]
