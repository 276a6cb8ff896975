"""Lesson 05's exercises."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from mplearn.checking import Budget, Case, Finding
from mplearn.checking.comparing import Experiment, Setting
from mplearn.course.advice import Advice, Fix, is_unexplained
from mplearn.course.exercise import GROUPS, Exercise, random_tensor
from mplearn.course.exercises import off_limits
from mplearn.course.exercises.costs import largest_share, tp_budget
from mplearn.course.exercises.parallel_attention.dropout_probe import INNER_P, OUTER_P, probe
from mplearn.course.exercises.parallel_attention.fused_layouts import load_fused_qkv
from mplearn.course.exercises.parallel_attention.models import DropoutMLP, SeparateAttention
from mplearn.models import make_masks

_DOCUMENTS = [[1, 1, 0, 1, 1], [1, 1, 1, 0, 1]]  # 0 ends a document, so the mask is not just causal
_BATCH, _SEQUENCE = len(_DOCUMENTS), len(_DOCUMENTS[0])
_TOKENS = _BATCH * _SEQUENCE
_FEATURES, _HEAD_WIDTH, _HEADS, _HIDDEN = 13, 6, 7, 23
_GROUPED_HEADS = (12, 4), (6, 3), (8, 2), (6, 1)  # query and key heads, for each of GROUPS
_HEAD = (_FEATURES + 1) * _HEAD_WIDTH  # the parameters that make one head's q, k or v
_HEAD_OF_OUT = _FEATURES * _HEAD_WIDTH


def _is_shape_error(lead: Finding) -> bool:
    error = lead.advice.strip().rpartition("Error: ")[2]
    return lead.kind == "exception" and any(word in error for word in ("shape", "size", "heads"))


def _uneven_heads(case: Case, lead: Finding) -> Iterator[Advice]:
    sizes = f"{_HEADS} heads of width {_HEAD_WIDTH}"
    if _is_shape_error(lead):
        yield Fix(
            f"Print the shapes of your pieces. There are {sizes}, so the ranks have different "
            "numbers of them. `take_shard` on the features cuts through a head: cut whole heads."
        )
    if lead.kind == "unowned_parameter":
        advice = f"{lead.advice}\nThere are {sizes}. `heads // n` for each rank leaves some out."
        yield Advice(advice)
    if lead.kind == "wrong_output" and is_unexplained(lead):
        yield Advice(
            f"There are {sizes}. Check that each rank has whole heads of that width, the same ones "
            "in all four layers, and that attention is given `mask`, which is not just causal."
        )


def _a_sum_for_each_branch(case: Case, lead: Finding) -> Iterator[Advice]:
    if lead.tensor != "sent backward":
        return
    calls = case.trace.select(phase="backward")[-1]
    if sum(call.shape == (_BATCH, _SEQUENCE, _FEATURES) for call in calls) > 1:
        yield Advice(
            "The values are right, but backward all-reduces x's gradient once for each of several "
            "branches. q, k and v read the same x: let autograd add their parts first.",
            cause="all_reduce_per_branch",
        )


def _shared_key_heads(case: Case, lead: Finding) -> Iterator[Advice]:
    wrong = {finding.tensor: finding.kind for finding in case.findings}
    if _is_shape_error(lead):
        yield Fix(
            "Print the shapes of q, k and v. The key heads do not divide among the ranks, and a "
            "rank's query heads need not use its key heads equally often."
        )
    if lead.kind == "wrong_output" and is_unexplained(lead):
        yield Advice(
            "Check which key head each query head reads. `enable_gqa` counts from this rank's first "
            "head, but the pairing goes by a head's number in the whole layer. And pass `mask` on."
        )
    if wrong.get("k.weight.grad") == wrong.get("v.weight.grad") == "partial_gradient":
        yield Advice(
            "k and v are replicated, but each rank uses them with its own query heads only, so it "
            "finds one term of their gradients. What marks a replicated tensor as it enters work "
            "that differs by rank?",
            cause="replicated_gradient_not_summed",
        )
    if list(wrong) == ["input 0 gradient"]:
        yield Advice(
            "Every weight's gradient is right, so follow each path from x. It must pass exactly one "
            "`copy_to_group`. If k and v have their own, they must be made from the x that has not "
            "been copied. If only their weights have one, from the x that has."
        )


def _attention_case(
    answer: Any, setting: Setting, members: tuple[int, ...], heads: tuple[int, int], budget: Budget
) -> Case:
    x = random_tensor(_BATCH, _SEQUENCE, _FEATURES, setting=setting)
    mask = make_masks(torch.tensor(_DOCUMENTS), end_of_document=0).attention
    reference = SeparateAttention(_FEATURES, *heads, _HEAD_WIDTH)
    experiment = Experiment(reference, answer, (x, mask), off_limits=off_limits.LAYERS_BUT_LINEAR)
    return experiment.run(members, setting, budget)


def _pair_budget(ranks: int, parameters: int, more_in_backward: int = 0) -> Budget:
    """One all-reduce of x's size each way. The row layer's bias comes on top of `parameters`."""
    x = _TOKENS * _FEATURES
    return tp_budget(ranks, x, x + more_in_backward, parameters + _FEATURES)


def _attention_by_heads(answer: Any, setting: Setting) -> Iterator[Case]:
    for members in GROUPS:
        n = len(members)
        budget = _pair_budget(n, largest_share(_HEADS, n) * (3 * _HEAD + _HEAD_OF_OUT))
        yield _attention_case(answer, setting, members, (_HEADS, _HEADS), budget)


def _grouped_query_attention(answer: Any, setting: Setting) -> Iterator[Case]:
    for members, (heads, key_heads) in zip(GROUPS, _GROUPED_HEADS):
        n = len(members)
        indices = 2 * heads  # room for buffers that say which key head a query head reads
        parameters = heads // n * (_HEAD + _HEAD_OF_OUT) + 2 * key_heads * _HEAD + indices
        # The gradients of k and v may be summed as activations or as weights.
        summed = 2 * key_heads * max(_TOKENS * _HEAD_WIDTH, _HEAD)
        budget = _pair_budget(n, parameters, summed)
        yield _attention_case(answer, setting, members, (heads, key_heads), budget)


def _repair_dropout(answer: Any, setting: Setting) -> Iterator[Case]:
    x = random_tensor(_BATCH, _SEQUENCE, _FEATURES, setting=setting)
    reference = DropoutMLP(_FEATURES, _HIDDEN, INNER_P, OUTER_P)
    experiment = Experiment(
        reference, answer, x, off_limits=off_limits.LAYERS_BUT_LINEAR, dropout=True
    )
    for members in GROUPS:
        n = len(members)
        budget = _pair_budget(n, (2 * _FEATURES + 1) * largest_share(_HIDDEN, n))
        case = experiment.run(members, setting, budget)
        if members == GROUPS[0] and not case.findings:  # what it finds does not depend on the group
            case = replace(case, findings=probe(answer, members, setting))
        yield case


EXERCISES = [
    Exercise(
        "attention_by_heads",
        "AttentionByHeads",
        _attention_by_heads,
        [_uneven_heads, _a_sum_for_each_branch],
    ).with_hints(
        "q, k and v are column layers and out is a row layer. But `take_shard` divides whatever "
        "dimension it is given. What must it be dividing here?",
        "Give the heads a dimension of their own before you cut: `unflatten` turns "
        "[heads × d, features] into [heads, d, features]. And three layers read the same x.",
        "For each weight, and the three column biases: unflatten the heads, take this rank's "
        "shard of them, and flatten again. In forward, copy x to the group once, attend as the "
        "whole module does, sum out's terms, and add its bias.",
    ),
    Exercise("load_fused_qkv", "load_qkv", load_fused_qkv).with_hints(
        "Write out the heads for heads=4 and key_heads=2. Which of them does rank 0 of 2 need, "
        "and in which order?",
        "Dimension 0 is really three dimensions: the key head, the place within that key head's "
        "block, and the row within a head. Which one do the ranks divide?",
        "Unflatten dimension 0 into [key_heads, heads / key_heads + 2, d], and take this rank's "
        "shard of the first. Split the second into queries, key and value, flatten the three "
        "dimensions of each part again, and join the parts.",
    ),
    Exercise(
        "grouped_query_attention",
        "GroupedAttention",
        _grouped_query_attention,
        [_shared_key_heads, _a_sum_for_each_branch],
    ).with_hints(
        "Start with forward. Number this rank's query heads as the whole layer does. Which key "
        "head does each one read?",
        "Indexing k and v along their heads gives each query head a copy of its own. In "
        "backward, a rank finds only its own query heads' part of their gradients.",
        "Shard q and out by heads, and keep k and v whole. Make the keys and values from x as it "
        "arrives, pass them through `copy_to_group`, and then pick each query head's. Only the "
        "queries are made from a copied x.",
    ),
    Exercise("repair_dropout", "ParallelDropoutMLP", _repair_dropout).with_hints(
        "For each of the two dropouts, ask whether its input is replicated or sharded.",
        "Streams with equal keys give equal masks. On one device, would hidden feature 0 always "
        "be dropped together with the feature that happens to come first on rank 1?",
        "One dropout is right as it is. Give the other a stream of its own, made once, whose key "
        "includes this rank's number in the group.",
    ),
]
