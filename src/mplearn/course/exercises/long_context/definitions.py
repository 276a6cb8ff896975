"""Lesson 11's exercises."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import Shard

from mplearn.checking import Budget, Case, Finding, Indexed
from mplearn.checking.comparing import Experiment, Setting, members_of
from mplearn.checking.report import Explanation, InterfaceError
from mplearn.course.advice import Advice, Fix, is_unexplained
from mplearn.course.exercise import ELEMENT, GROUPS, Exercise, random_tensor
from mplearn.course.exercises import off_limits
from mplearn.course.exercises.costs import largest_share, ring_all_reduce_bytes
from mplearn.course.exercises.long_context import models
from mplearn.course.exercises.long_context.softmax_summaries import merge_cases
from mplearn.launch import device
from mplearn.parallel.sequence import sequence_indices
from mplearn.parallel.shards import IGNORE_INDEX
from mplearn.wording import count

_THREE, _TWO, _FOUR, _SUBGROUP = GROUPS
_BATCH = 2
# On 4 ranks a ring's buffers are as large as all the keys. It takes a longer ring to tell them apart.
_LONG_RING = 10

Suspects = Mapping[Explanation, nn.Module]  # mistaken references

_NO_MASK = Explanation(
    "causal_mask_missing",
    "attention without a mask.",
    "A query may attend only to keys at or before its position.",
)
_TILED = Explanation(
    "kv_heads_repeated_in_wrong_order",
    "the copies of the key heads are in the wrong order.",
    "Neighbouring query heads share a key head, so the copies must go 0, 0, 1, 1. `repeat` and `cat` "
    "give 0, 1, 0, 1.",
)
_OWNER = "Compare this rank's positions with those of the block's owner, which changes."
_ONE_MASK = Explanation("positions_restart", "every block gets the same triangular mask.", _OWNER)
_CONTIGUOUS = Explanation(
    "assumes_contiguous_shards", "the mask takes the pieces to be contiguous.", _OWNER
)
_NEXT = "The target at position i is the label at i + 1, and the last position has none."
_WRONG_SHIFTS = {
    "not at all": Explanation("labels_not_shifted", "the labels are not shifted.", _NEXT),
    "with a wrap": Explanation("labels_wrapped", "the last token is given the first label.", _NEXT),
    "after counting": Explanation(
        "labels_counted_before_shift",
        "the labels are counted before the shift.",
        "No position predicts a sequence's first label. Count the shifted targets.",
    ),
}


def _run(
    experiment: Experiment,
    members: tuple[int, ...],
    setting: Setting,
    budget: Budget,
    suspects: Suspects,
    detail: str = "",
) -> Case:
    """One case. A wrong output is named if it is the right one for a mistaken reference."""
    case = experiment.run(members, setting, budget, detail)
    if not case.findings or case.findings[0].tensor != "output":
        return case
    lead, *others = case.findings
    for explanation, mistaken in suspects.items():
        again = replace(experiment, module=mistaken).run(members, setting, Budget())
        if again.checked and all(finding.tensor != "output" for finding in again.findings):
            lead = explanation.instead_of(lead)
            break
    return replace(case, findings=[lead, *others])


def _ulysses(answer: Any, setting: Setting) -> Iterator[Case]:
    heads, length, width = 12, 17, 7
    whole = random_tensor(3, _BATCH, heads, length, width, setting=setting)
    for members, key_heads in (_THREE, 12), (_TWO, 6), (_THREE, 1), (_FOUR, 2), (_SUBGROUP, 3):
        n = len(members)
        experiment = Experiment(
            models.CausalAttention(),
            lambda _, group: models.Calling(answer, length, group),
            (whole[0], *whole[1:, :, :key_heads]),
            input=Shard(2),
            output=Shard(2),
            off_limits=off_limits.ULYSSES,
        )
        one_head = _BATCH * largest_share(length, n) * width * ELEMENT
        sent = (n - 1) / n * 2 * (heads + max(key_heads, n)) * one_head
        suspects = {_NO_MASK: models.CausalAttention(causal=False)}
        if 1 < key_heads < n:
            suspects[_TILED] = models.CausalAttention(tiles=n // key_heads)
        budget = Budget(forward_bytes=sent, backward_bytes=sent)
        detail = f" with {count(key_heads, 'key head')}"
        yield _run(experiment, members, setting, budget, suspects, detail)


def _ulysses_mistake(case: Case, lead: Finding) -> Iterator[Advice]:
    if lead.kind == "too_much_communication" and any(case.trace.select(kind="all_gather")):
        advice = f"{lead.advice}\nNothing needs to be gathered: a rank needs only its own heads."
        yield Advice(advice, cause="needless_all_gather")
    if lead.kind == "too_much_communication":
        advice = f"{lead.advice}\nCopy key heads only if there are fewer than ranks, and only to n."
        yield Advice(advice)
    if lead.kind == "missing_gradient":
        yield Advice("Autograd does not see a raw `dist.all_to_all_single`. Use `AllToAll.apply`.")
    if lead.kind in ("exception", "mismatch") and "with 1 key head" in case.label:
        fix = "There are fewer key heads than ranks. Make a copy for each rank."
        yield Fix(fix, cause="too_few_kv_heads")
    if lead.tensor == "output" and (lead.kind == "wrong_slice" or is_unexplained(lead)):
        yield Advice(
            "If the shape is right, the order may not be. The all-to-all cuts and joins along "
            "dimension 0, and `reshape` never moves a number: bring the ranks and the tokens to the "
            "front with `permute`. Try it on a tensor that spells out its head and its token."
        )


def _ring_module(answer: Any, length: int, zigzag: bool, _full: nn.Module, group: Any) -> nn.Module:
    if not hasattr(answer, "apply"):
        raise InterfaceError("Pass the class, a torch.autograd.Function, and not its `apply`.")
    n = group.size()
    positions = [sequence_indices(length, rank, n, zigzag).to(device()) for rank in range(n)]
    return models.Calling(answer.apply, positions, group)


def _ring(answer: Any, setting: Setting) -> Iterator[Case]:
    heads, width = 3, 32
    # Equal pieces come first: with them, mistakes in backward run to the end and can be named.
    for members, length, zigzag, detail in (
        (_THREE, 15, False, " with equal pieces"),
        (_THREE, 17, True, " with unequal zigzag pieces"),
        (_TWO, 7, True, ""),
        (_SUBGROUP, 10, False, ""),
        (members_of(_LONG_RING), 2 * _LONG_RING, True, " (simulated, for memory)"),
    ):
        n = len(members)
        layout = Indexed(2, partial(sequence_indices, zigzag=zigzag))
        experiment = Experiment(
            models.CausalAttention(),
            partial(_ring_module, answer, length, zigzag),
            tuple(random_tensor(3, _BATCH, heads, length, width, setting=setting)),
            input=layout,
            output=layout,
            off_limits=off_limits.CONTEXT_PARALLEL,
        )
        piece = _BATCH * heads * largest_share(length, n) * width * ELEMENT
        budget = Budget(forward_bytes=2 * (n - 1) * piece, backward_bytes=4 * n * piece)
        if n == _LONG_RING:
            budget = replace(budget, peak_bytes=2 * n * piece)
            setting = setting.simulated()
        pieces = [sequence_indices(length, rank, n, zigzag) for rank in range(n)]
        back = torch.cat(pieces).argsort()
        local = torch.cat([torch.arange(len(tokens)) for tokens in pieces])[back]
        suspects = {_NO_MASK: models.CausalAttention(causal=False)}
        suspects[_ONE_MASK] = models.CausalAttention(places=local)
        if zigzag:
            suspects[_CONTIGUOUS] = models.CausalAttention(places=back)
        yield _run(experiment, members, setting, budget, suspects, detail)


def _ring_mistake(case: Case, lead: Finding) -> Iterator[Advice]:
    if lead.tensor == "peak memory":
        yield Advice(
            "The values are right, but a rank may never hold all the keys and values. Do not gather "
            "them, or keep the blocks that pass. Save only this rank's q, k, v, output and "
            "log-sum-exp, and send the blocks round again in backward."
        )
    if lead.kind == "missing_gradient":
        yield Advice("Forward is right. Now `backward` must return the gradients of q, k and v.")
    if lead.kind == "mismatch" and "unequal" in case.label:
        fix = "The block that arrives is not the size of the one that leaves. Whose is it?"
        yield Fix(fix, cause="buffer_sized_for_own_shard")
    if lead.tensor == "sent forward" and any(case.trace.select(kind="send")):
        yield Advice(f"{lead.advice}\nn blocks take n − 1 hops: nothing is sent after the last.")
    if lead.kind == "wrong_slice" and lead.tensor != "output":
        yield Advice(
            "The gradients are complete, and on the wrong rank. Count their hops: a sum that starts "
            "on its block's owner needs n to get home.",
            cause="ring_kv_gradients_not_returned",
        )
    if lead.tensor == "output" and is_unexplained(lead):
        yield Advice(
            "Blocks move to the next rank, so after i hops rank r holds that of rank (r − i) % n."
        )


def _shift_then_shard(answer: Any, setting: Setting) -> Iterator[Case]:
    vocab, width = 23, 5
    for members, length in (_THREE, 18), (_TWO, 13), (_FOUR, 19), (_SUBGROUP, 17):
        generator = torch.Generator().manual_seed(setting.seed + 1)
        tokens = torch.randint(vocab, (3, length), generator=generator)
        labels = tokens.clone()
        labels[1, :5] = labels[2, :2] = labels[2, -4:] = IGNORE_INDEX  # two prompts, and padding
        reference = partial(models.NextTokenLoss, vocab, length, width)
        experiment = Experiment(
            reference(),
            partial(models.ShardedLoss, answer),
            (tokens, labels),
            after_backward=methodcaller("sum_gradients"),
            off_limits=off_limits.LAYERS,
        )
        parameters = sum(p.numel() for p in experiment.module.parameters())
        budget = Budget(
            forward_bytes=ring_all_reduce_bytes(2, len(members)),
            backward_bytes=ring_all_reduce_bytes(parameters, len(members)),
        )
        suspects = {mistake: reference(shift) for shift, mistake in _WRONG_SHIFTS.items()}
        yield _run(experiment, members, setting, budget, suspects)


def _never_summed(case: Case, lead: Finding) -> Iterator[Advice]:
    if lead.tensor == "output" and not any(case.trace.select(phase="forward")):
        advice = "Forward sends nothing, so a rank knows only its own tokens' loss. Sum the terms."
        yield Advice(advice, cause="output_not_summed")


EXERCISES = [
    Exercise("ulysses", "ulysses", _ulysses, [_ulysses_mistake]).with_hints(
        "Pieces of different lengths cannot be stacked, but they can be joined along the tokens. "
        "So which dimension must the tokens be in, for the all-to-all?",
        "On the way out, a rank gives its own t tokens to everyone, and takes each rank's "
        "number of them. On the way back the two lists change places. A key head that several "
        "ranks need must be copied before the trade, and autograd sums the copies' gradients.",
        "Repeat each key head n // key_heads times, if that is more than 1. Rearrange each input "
        "as [n × t, batch, heads / n, d] and trade it for [s, batch, heads / n, d]. Attend. Put "
        "the tokens first again, trade back, and undo the first rearrangement.",
    ),
    Exercise("merge_softmax", "merge_summaries", merge_cases).with_hints(
        "The two totals cannot be added as they are. What has been subtracted from the scores "
        "in each?",
        "exp(score − new top) = exp(score − old top) × exp(old top − new top). The second factor "
        "is the same for a whole block, and never above 1.",
        "Take the larger top. Find each block's factor, subtracting 0 in place of the new top "
        "where that is −inf. Then add the totals, and the weighted sums, each times its factor.",
    ),
    Exercise("ring_attention", "CausalRing", _ring, [_ring_mistake]).with_hints(
        "Get forward right first. At each step, whose block does this rank hold, and whose will "
        "arrive? The first decides the mask, and the second the size to receive.",
        "At step i the owner is (r − i) % n. Backward rebuilds a block's weights with the same "
        "mask as forward, but from the final log-sum-exp, and takes δ from the final output.",
        "Forward: n times, attend and merge, passing the block on in between. Backward: stack k, "
        "v and two tensors of zeros. n times, add this block's terms to ∇q and to those two, "
        "and pass all four on. The last hop brings this rank's own gradients home.",
    ),
    Exercise("shift_then_shard", "sharded_loss", _shift_then_shard, [_never_summed]).with_hints(
        "Three things depend on the whole sequence: a token's target, its position, and how "
        "many targets count. Find all three before you split anything.",
        "The ranks have different numbers of targets that count, so a mean of their means is "
        "wrong. Every rank has all the labels, and can count them without asking.",
        "Move the labels one place left and end them with −100. Split tokens, targets and "
        "`arange(s)` alike. Sum this rank's losses, sum that over the group with lesson 03's "
        "function whose backward is the identity, and divide by the whole count.",
    ),
]
