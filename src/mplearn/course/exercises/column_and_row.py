"""Lesson 04's exercises."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.tensor import Shard

from mplearn.checking import Budget, Case, Finding
from mplearn.checking.comparing import Experiment, Setting
from mplearn.course.advice import Advice, backward_calls, raised
from mplearn.course.exercise import GROUPS, Exercise, random_tensor
from mplearn.course.exercises import off_limits
from mplearn.course.exercises.costs import largest_share, tp_budget
from mplearn.models import Conv1D, GatedMLP

_BATCH, _SEQUENCE = 2, 5
_TOKENS = _BATCH * _SEQUENCE
_IN, _OUT, _HIDDEN = 13, 17, 23  # all different, and none divides


def _transposed(case: Case, lead: Finding) -> Iterator[Advice]:
    if raised(lead, "shapes", "size"):
        yield Advice(
            f"{lead.advice}\nHere in is {_IN} and out is {_OUT}. A Conv1D's weight is [in, out], and "
            "F.linear expects [out, in]. Print the shapes of your pieces."
        )


def _summed_pieces(case: Case, lead: Finding) -> Iterator[Advice]:
    piece = f"[{_BATCH}, {_SEQUENCE}, {largest_share(_IN, 3)}]"
    if lead.kind == "mismatch" and "all_reduce" in lead.advice and piece in lead.advice:
        yield Advice(
            f"An all-reduce is given each rank's piece of x, or of its gradient ({piece} on rank 0). "
            "Pieces are not terms, and must not be summed. `copy_to_group` is for a replicated input, "
            "and a row layer's is sharded.",
            cause="shards_all_reduced",
        )


def _bias_inside_the_sum(case: Case, lead: Finding) -> Iterator[Advice]:
    """Two ways to count a row layer's bias once, which mend the output but not the gradient."""
    if lead.tensor not in ("bias.grad", "down.bias.grad", "2.bias.grad") or len(case.findings) > 1:
        return
    if lead.kind == "missing_gradient" and len(lead.ranks) < len(case.parameter_bytes):
        yield Advice(
            "Only one rank adds the bias. The others keep a copy that they never use, so it never "
            "learns, and the copies drift apart. Let every rank add it, after the sum.",
            cause="bias_added_on_one_rank",
        )
    if lead.cause == "mean_instead_of_sum":
        yield Advice(
            "Dividing the bias by the number of ranks mends the output, not the gradient: each copy "
            "gets only its share, and nothing adds the shares up. Add the whole bias after the sum.",
            cause="parameter_divided_by_ranks",
        )


def _gated_mistake(case: Case, lead: Finding) -> Iterator[Advice]:
    if lead.tensor == "sent backward" and backward_calls(case) == ["all_reduce"] * 2:
        yield Advice(
            "The values are right, but backward has two all-reduces. If gate and up have one each, "
            "both sum a part of the same gradient, x's. Can the parts be added first?",
            cause="all_reduce_per_branch",
        )
    if lead.tensor == "input gradient" and lead.kind == "wrong_gradient":
        yield Advice(
            "Everything else is right, so look at how x enters. It goes into both gate and up, and "
            "the gradient from each must be summed over the ranks, exactly once."
        )
    if lead.kind == "too_much_memory" and any(case.trace.select(kind="all_gather")):
        yield Advice(
            "Nothing needs to be gathered. Which way must down be split, to take the hidden "
            "features as gate and up leave them? Keep only that piece.",
            cause="needless_all_gather",
        )


def _cases(
    module: nn.Module,
    budget: Callable[[int], Budget],
    answer: Any,
    setting: Setting,
    **layouts: Any,
) -> Iterator[Case]:
    x = random_tensor(_BATCH, _SEQUENCE, _IN, setting=setting)
    experiment = Experiment(module, answer, x, **layouts, off_limits=off_limits.LAYERS)
    return (experiment.run(members, setting, budget(len(members))) for members in GROUPS)


def _conv1d_column(answer: Any, setting: Setting) -> Iterator[Case]:
    def budget(n: int) -> Budget:
        return tp_budget(n, 0, _TOKENS * _IN, held=(_IN + 1) * largest_share(_OUT, n))

    return _cases(Conv1D(_OUT, _IN), budget, answer, setting, output=Shard(-1))


def _conv1d_row(answer: Any, setting: Setting) -> Iterator[Case]:
    def budget(n: int) -> Budget:
        return tp_budget(n, _TOKENS * _OUT, 0, held=(largest_share(_IN, n) + 1) * _OUT)

    return _cases(Conv1D(_OUT, _IN), budget, answer, setting, input=Shard(-1))


def _mlp_budget(inner_layers: int, n: int) -> Budget:
    held = (inner_layers * (_IN + 1) + _IN) * largest_share(_HIDDEN, n) + _IN
    return tp_budget(n, _TOKENS * _IN, _TOKENS * _IN, held)


def _gated_mlp(answer: Any, setting: Setting) -> Iterator[Case]:
    return _cases(GatedMLP(_IN, _HIDDEN), partial(_mlp_budget, 2), answer, setting)


def _repair_bias(answer: Any, setting: Setting) -> Iterator[Case]:
    mlp = nn.Sequential(nn.Linear(_IN, _HIDDEN), nn.GELU(), nn.Linear(_HIDDEN, _IN))
    return _cases(mlp, partial(_mlp_budget, 1), answer, setting)


EXERCISES = [
    Exercise("conv1d_column", "ColumnConv1D", _conv1d_column, [_transposed]).with_hints(
        "A Conv1D stores its weight as [in, out]. Which dimension does a column layer split, "
        "and what happens to the bias?",
        "Forward sends nothing. But every rank uses all of x with its own columns: what does "
        "that mean for x's gradient, and which of lesson 03's functions sees to it?",
        "Keep this rank's shard of the weight's last dimension and of the bias as Parameters. In "
        "forward, pass x through the function that sums in backward, then multiply and add.",
    ),
    Exercise(
        "conv1d_row", "RowConv1D", _conv1d_row, [_transposed, _summed_pieces, _bias_inside_the_sum]
    ).with_hints(
        "x arrives already split along its features. Which dimension of an [in, out] weight "
        "goes with them, and what is the product of the two pieces?",
        "Each rank gets one term of the output. `torch.addmm` would add the bias to every term.",
        "Keep this rank's shard of the weight's first dimension, and the whole bias. In forward, "
        "multiply, sum the terms over the group, and only then add the bias.",
    ),
    Exercise(
        "gated_mlp", "ParallelGatedMLP", _gated_mlp, [_gated_mistake, _bias_inside_the_sum]
    ).with_hints(
        "silu and the product treat each hidden feature on its own. How must gate and up be "
        "split for a rank to have both halves of the same features?",
        "gate and up are column layers, and down is a row layer. Two separate column layers "
        "would each all-reduce their part of x's gradient. Can autograd add the parts first?",
        "Shard gate's and up's outputs and down's inputs alike, and keep down's bias whole. In "
        "forward, copy x to the group once and feed the result to both. Sum down's terms over "
        "the group, then add its bias.",
    ),
    Exercise("repair_bias", "ShardedMLP", _repair_bias, [_bias_inside_the_sum]).with_hints(
        "It is right on one rank, and right whenever the biases are zero. Compare it with the "
        "whole MLP on three ranks.",
        "Write out the sum that reduce_from_group computes. How often is each bias in it?",
        "A rank's term should hold only what differs between ranks. What they all share belongs "
        "after the sum. Dividing by the number of ranks would mend the output, not the gradient.",
    ),
]
