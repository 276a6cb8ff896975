"""Lesson 05's exercises."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from mplearn.checking import Budget, Case
from mplearn.checking.comparing import Experiment, Setting, members_of
from mplearn.course.exercise import GROUPS, Cases, Exercise, random_tensor
from mplearn.course.exercises import off_limits
from mplearn.course.exercises.costs import largest_share, tp_budget
from mplearn.course.exercises.parallel_attention import advice, fused_layouts
from mplearn.course.exercises.parallel_attention.dropout_probe import INNER_P, OUTER_P, probe
from mplearn.course.exercises.parallel_attention.models import (
    BATCH,
    FEATURES,
    HEAD_DIM,
    SEQUENCE,
    DropoutMLP,
    SeparateAttention,
)
from mplearn.wording import count

_THREE, _TWO, _FOUR, _SUBGROUP = GROUPS
_TOKENS = BATCH * SEQUENCE
_HEAD = (FEATURES + 1) * HEAD_DIM  # the parameters that make one head's q, k or v
_HEAD_OF_OUT = FEATURES * HEAD_DIM
_RNG_STATES = 2048  # elements: room for three of a CPU generator's
_HIDDEN = 251  # so wide that a whole weight does not fit in that room
_ONLY_ON_GPUS = (
    "This case passes on a CPU. A GPU has its own default generator, and `torch.set_rng_state` and "
    "`torch.default_generator` do not change it."
)
_ON_TWELVE = "The smaller cases pass. This one has more than ten ranks, and they are on two nodes."


def _block_budget(ranks: int, held: int, more_in_backward: int = 0) -> Budget:
    """One all-reduce of x's size in each pass. The row-parallel bias is added to `held`."""
    x = _TOKENS * FEATURES
    return tp_budget(ranks, x, x + more_in_backward, held + FEATURES)


def _attention_case(
    answer: Any, setting: Setting, members: tuple[int, ...], heads: int, kv_heads: int
) -> Case:
    own_heads, indices = largest_share(heads, len(members)), heads * HEAD_DIM
    held = own_heads * (_HEAD + _HEAD_OF_OUT) + indices
    if kv_heads == heads:
        budget = _block_budget(len(members), held + 2 * own_heads * _HEAD)
        detail = f" with {heads} heads"
    else:
        # The gradients of k and v may be summed as activations or as weights.
        summed = 2 * kv_heads * max(_TOKENS * HEAD_DIM, _HEAD)
        budget = _block_budget(len(members), held + 2 * kv_heads * _HEAD, summed)
        detail = f" ({heads} query heads, {count(kv_heads, 'KV head')})"
    x = random_tensor(BATCH, SEQUENCE, FEATURES, setting=setting)
    mask = random_tensor(BATCH, 1, SEQUENCE, SEQUENCE, setting=setting) > 0
    mask |= torch.eye(SEQUENCE, dtype=torch.bool)
    reference = SeparateAttention(FEATURES, heads, kv_heads, HEAD_DIM)
    experiment = Experiment(reference, answer, (x, mask), off_limits=off_limits.LAYERS_BUT_LINEAR)
    return experiment.run(members, setting, budget, detail)


def _attention(
    sizes: list[tuple[tuple[int, ...], int, int]], answer: Any, setting: Setting
) -> Iterator[Case]:
    """sizes: each case's members, query heads and KV heads."""
    for members, heads, kv_heads in sizes:
        yield _attention_case(answer, setting, members, heads, kv_heads)


def _repair_dropout(answer: Any, setting: Setting) -> Iterator[Case]:
    x = random_tensor(BATCH, SEQUENCE, FEATURES, setting=setting)
    reference = DropoutMLP(FEATURES, _HIDDEN, INNER_P, OUTER_P)
    experiment = Experiment(
        reference, answer, x, off_limits=off_limits.LAYERS_BUT_LINEAR, dropout=True
    )
    budget = _block_budget(3, (2 * FEATURES + 1) * largest_share(_HIDDEN, 3) + _RNG_STATES)
    case = experiment.run(_THREE, setting, budget)
    yield replace(case, findings=case.findings or probe(answer, _THREE, setting).findings)
    experiment.accumulates = False  # once is enough
    yield experiment.run(_SUBGROUP, setting, budget)


def _dropout_on_twelve_ranks(answer: Any, setting: Setting) -> Iterator[Case]:
    yield replace(probe(answer, members_of(12), setting), premise=_ON_TWELVE)


def _with_real_generators(cases: Cases, answer: Any, setting: Setting) -> Iterator[Case]:
    """Say so if an answer fails only because a GPU's default generator is not the CPU's."""
    on_cpus = cases(answer, replace(setting, gpus=False))
    for index, case in enumerate(cases(answer, setting)):
        if index == 0 and any("dropout" in f.cause for f in case.findings):
            case = case if next(on_cpus).findings else replace(case, premise=_ONLY_ON_GPUS)
        yield case


EXERCISES = [
    Exercise(
        "attention_by_heads",
        "AttentionByHeads",
        partial(_attention, [(_THREE, 7, 7), (_FOUR, 5, 5), (_SUBGROUP, 7, 7)]),
        [advice.uneven_heads, advice.all_reduce_per_branch],
        idle_rank="The statement promises at least as many heads as ranks.",
        past_ten=partial(_attention, [(_TWO, 23, 23)]),
    ).with_hints(
        "q, k and v are column-parallel, and out is row-parallel. `take_shard` divides the "
        "dimension that you give it, and does not know about heads. What must it divide here?",
        "Give the heads their own dimension before you shard: `unflatten` turns "
        "[heads × d, features] into [heads, d, features]. Note that three layers read the same x.",
        "For each weight, and for the biases of q, k and v: unflatten the heads, take this rank's "
        "shard, and flatten again. In forward, call `copy_to_group` on x once, and compute "
        "attention as the whole module does. Then all-reduce out's partial sums, and add its bias.",
    ),
    Exercise(
        "load_fused_qkv",
        "load_qkv",
        fused_layouts.load_fused_qkv,
        idle_rank="The number of ranks divides the KV heads, so every rank has at least one.",
        past_ten=fused_layouts.on_eleven_ranks,
    ).with_hints(
        "Write down the checkpoint's heads for heads=4 and key_heads=2. Which of them does rank 0 "
        "of 2 need, and in which order?",
        "Dimension 0 combines three dimensions: the KV head's group, the head within that group, "
        "and the row within a head. Which of the three is sharded?",
        "Unflatten dimension 0 into [key_heads, heads / key_heads + 2, d], and take this rank's "
        "shard of the first dimension. Split the second into the queries, the key and the value. "
        "Flatten the three dimensions of each part again, and concatenate the parts.",
    ),
    Exercise(
        "grouped_query_attention",
        "GroupedAttention",
        partial(_attention, [(_THREE, 12, 4), (_FOUR, 8, 1), (_SUBGROUP, 12, 4)]),
        [advice.replicated_kv_heads, advice.all_reduce_per_branch],
        idle_rank="The number of ranks divides the query heads, so every rank has at least one.",
        past_ten=partial(_attention, [(_TWO, 22, 11)]),
    ).with_hints(
        "Start with forward. Number this rank's query heads as the whole layer does. Which KV head "
        "does each one read?",
        "Index k and v along their heads, to give each query head a copy of its KV head. In "
        "backward, a rank computes only a partial sum of their gradients, from its own query heads.",
        "Shard q and out by heads, and replicate k and v. Compute the keys and values from the "
        "original x, pass them through `copy_to_group`, and then select each query head's KV head. "
        "Only the queries are computed from an x that has passed through `copy_to_group`.",
    ),
    Exercise(
        "repair_dropout",
        "ParallelDropoutMLP",
        partial(_with_real_generators, _repair_dropout),
        [advice.dropout_in_eval_mode],
        idle_rank="The statement promises every rank at least one hidden feature.",
        past_ten=partial(_with_real_generators, _dropout_on_twelve_ranks),
    ).with_hints(
        "For each of the two dropouts, ask whether its input is replicated or sharded.",
        "Streams with equal arguments give equal masks. On one device, would rank 0's first hidden "
        "feature always be dropped together with rank 1's first hidden feature?",
        "One dropout is right as it is. Give the other its own `RandomStream`, created once, with "
        "the group rank as a second argument. Do not add the rank to the seed.",
    ),
]
