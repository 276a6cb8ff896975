"""Lesson 06's exercises."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mplearn.checking import Budget, Case, Finding, Indexed
from mplearn.checking.comparing import Experiment, Setting
from mplearn.course.advice import Advice, Fix, raised, used_a_calls_result
from mplearn.course.exercise import ELEMENT, GROUPS, Exercise, random_tensor
from mplearn.course.exercises import off_limits
from mplearn.course.exercises.costs import largest_share, ring_all_reduce_bytes, tp_budget
from mplearn.course.exercises.parallel_vocabulary import models
from mplearn.parallel.shards import IGNORE_INDEX

_OFF_LIMITS = (*off_limits.LAYERS, "torch.distributed.tensor.parallel.loss")
_VOCAB, _WIDTH, _BATCH, _SEQUENCE = 37, 7, 5, 13  # 37 leaves one over on 2, 3 and 4 ranks
_TOKENS = _BATCH * _SEQUENCE
_NUMBERS_A_TOKEN = 5  # four are needed, which leaves room for gathering one of them
_TIGHT, _LOOSE = 0.5, 1e4  # limits on the norm that it does and does not exceed
_LOCAL_STATISTICS = "local_softmax_max", "local_softmax_sum", "local_label_smoothing"
_NOTHING_TO_CLIP = "under the limit"


def _tokens(setting: Setting, ignored: int = 0) -> Tensor:
    """Every token is there, so no seam goes untested, and some are there twice."""
    values = torch.arange(_TOKENS) % _VOCAB
    values[_TOKENS - ignored :] = IGNORE_INDEX
    order = torch.randperm(_TOKENS, generator=torch.Generator().manual_seed(setting.seed))
    return values[order].view(_BATCH, _SEQUENCE)


def _dealt(size: int, rank: int, ranks: int) -> Tensor:
    return torch.arange(rank, size, ranks)


def _odd_vocabulary(answer: Any, setting: Setting) -> Iterator[Case]:
    experiment = Experiment(
        models.Bigram(_VOCAB, _WIDTH),
        answer,
        _tokens(setting),
        output=Indexed(-1, _dealt),
        off_limits=_OFF_LIMITS,
    )
    for members in GROUPS:
        n, x = len(members), _TOKENS * _WIDTH
        held = largest_share(_VOCAB, n) * _WIDTH + _VOCAB  # and an index
        yield experiment.run(members, setting, tp_budget(n, x, x, held))


def _sharded_cross_entropy(answer: Any, setting: Setting) -> Iterator[Case]:
    x = random_tensor(_BATCH, _SEQUENCE, _WIDTH, setting=setting)
    for members, smoothing in zip((GROUPS[0], *GROUPS), (0.0, 0.1, 0.3, 0.2, 0.1)):
        experiment = Experiment(
            models.Classifier(x, _VOCAB, smoothing),
            functools.partial(models.ShardedClassifier, loss=answer),
            _tokens(setting, ignored=9),
            off_limits=_OFF_LIMITS,
        )
        sent = ring_all_reduce_bytes(_NUMBERS_A_TOKEN * _TOKENS, len(members))
        budget = Budget(forward_bytes=sent, backward_bytes=0)
        yield experiment.run(members, setting, budget, f" with smoothing {smoothing:g}")


def _global_norm_clip(answer: Any, setting: Setting) -> Iterator[Case]:
    x = random_tensor(_BATCH, _SEQUENCE, _WIDTH, setting=setting)
    for members, limit in (*((members, _TIGHT) for members in GROUPS), (GROUPS[0], _LOOSE)):
        experiment = Experiment(
            models.block(_WIDTH, 11),
            models.ShardedBlock,
            x,
            off_limits=_OFF_LIMITS,
            optimizer=lambda module: torch.optim.SGD(module.parameters(), lr=1e-3),
            before_step=functools.partial(_clip_with, answer, limit),
            reference_before_step=functools.partial(_clip_on_one_device, limit),
        )
        two_numbers_gathered = 2 * (len(members) - 1) * ELEMENT
        case = experiment.run(
            members, setting, Budget(step_calls=1, step_bytes=two_numbers_gathered)
        )
        if limit == _LOOSE:  # that it never bites is the point here, and needs no note
            case = replace(case, label=f"{case.label} {_NOTHING_TO_CLIP}", notes=[])
        yield case


def _clip_with(answer: Any, limit: float, module: Any) -> None:
    answer(list(module.sharded), list(module.replicated), limit, module.group)


def _clip_on_one_device(limit: float, module: Any) -> None:
    torch.nn.utils.clip_grad_norm_(module.parameters(), limit)


def _embedding_mistake(case: Case, lead: Finding) -> Iterator[Advice]:
    if raised(lead, "out of range", "out of bounds"):
        yield Fix(
            "A rank has fewer rows than there are tokens, and not every rank has as many. Turn each "
            "token into its row, and give the other ranks' tokens a row that exists.",
            cause="token_outside_shard",
        )
    if lead.tensor == "output" and lead.cause not in ("wrong_shape", "missing_output"):
        if not any(case.trace.select(phase="forward")):
            advice = "Forward sends nothing, so a rank sees only its own tokens' vectors. Sum them."
            yield Advice(advice, cause="output_not_summed")
        yield Advice(
            "Check three things: that rank r keeps rows r, r + n, r + 2n and so on; that the other "
            "ranks' tokens get zeros, and not some row's vector; and that the sum comes before tanh."
        )
    if lead.tensor.endswith(".grad") and not any(case.trace.select(phase="backward")):
        yield Advice(
            "Forward is right, but backward sends nothing. The head is a column layer, so each rank "
            "finds only one term of its input's gradient. The lookup needs their sum.",
            cause="input_gradient_not_summed",
        )
    if lead.kind == "unowned_parameter":
        advice = f"{_VOCAB} tokens do not divide among the ranks. Some ranks need one more row."
        yield Advice(advice)


def _loss_mistake(case: Case, lead: Finding) -> Iterator[Advice]:
    if raised(lead, "out of range", "out of bounds"):
        yield Fix(
            "A target may be another rank's, or -100. Subtract this rank's first token, and give "
            "those that then fall outside its columns a column that exists.",
            cause="token_outside_shard",
        )
    if lead.kind == "too_much_communication" and lead.tensor == "sent forward":
        yield Advice(f"{lead.advice}\nSum over this rank's tokens first, and send only those sums.")
    if lead.tensor == "output" and lead.cause not in _LOCAL_STATISTICS:
        if any(word in lead.evidence.lower() for word in ("nan", "inf", "finite")):
            yield Advice(
                "Some logits are near 1,000 and some near -1,000, where exp gives inf and 0. "
                "Subtract each position's largest logit, over all the ranks, before you take it.",
                cause="softmax_overflow",
            )
        if case.label.endswith("smoothing 0"):
            yield Advice(
                "This case has no smoothing. Check that ignored targets add nothing, and are not "
                "counted in the mean; and that this rank's first token comes from `shard_sizes`."
            )
        yield Advice(
            "It is right without smoothing. The mean logit is a sum over all the ranks, divided by "
            "`vocab`: the shards differ in size, so the mean of their means is not it.",
            cause="wrong_label_smoothing",
        )
    if lead.tensor != "output" and lead.kind in ("wrong_gradient", "missing_gradient"):
        yield Advice(
            "The loss is right, and its gradient is not. It should be the softmax, minus the smoothed "
            "target, over the number of targets that count, and zero for the others. If you rely on "
            "autograd, remember that it does not see `dist.all_reduce`: detach the maximum."
        )


def _clipping_mistake(case: Case, lead: Finding) -> Iterator[Advice]:
    if raised(lead, "NoneType"):
        yield Fix(
            "A frozen parameter's `.grad` is None: leave it out. And `dist.all_reduce` works in "
            "place, and returns None."
        )
    if case.label.endswith(_NOTHING_TO_CLIP):
        yield Advice(
            "Here the norm is under `max_norm`, so nothing may change. Never scale by more than 1.",
            cause="clip_scales_up",
        )
    if lead.tensor == "sent step":
        yield Advice(f"{lead.advice}\nAdd up this rank's squares first, and send their total once.")


EXERCISES = [
    Exercise("odd_vocabulary", "DealtBigram", _odd_vocabulary, [_embedding_mistake]).with_hints(
        "Write out who has tokens 0 to 6 on three ranks. For token t, which rank has it, and in "
        "which of its rows?",
        "The owner is t % n and the row is t // n, but the last row may not exist on every rank. "
        "The head is a column layer with the same weight: what must its input go through?",
        "Keep a copy of every nth row, from this rank's. In forward, look up a safe row for each "
        "token, zero the vectors that are not yours, and sum over the group. Then take tanh, "
        "copy to the group, and multiply by your rows.",
    ),
    Exercise(
        "sharded_cross_entropy",
        "sharded_cross_entropy",
        _sharded_cross_entropy,
        [used_a_calls_result, _loss_mistake],
    ).with_hints(
        "Write one position's loss in terms of sums over the vocabulary. Each rank can add up its "
        "own part of each. How many are there?",
        "After the maximum there are three: the exponentials, the target's logit and all the "
        "logits. A target of -100 belongs to no rank, but its other two sums are not zero.",
        "Subtract the detached maximum over all ranks. Sum the three per-position numbers with "
        "reduce_from_group, and combine them, dividing the last by the whole vocabulary. Zero the "
        "ignored positions, and divide the total by the number of the others.",
    ),
    Exercise(
        "global_norm_clip", "clip_gradients", _global_norm_clip, [_clipping_mistake]
    ).with_hints(
        "One device squares each element of each gradient once. Which elements does only this "
        "rank have, and which does every rank have?",
        "Squares add up across ranks, and norms do not. Only one of the two lists needs the "
        "all-reduce, but both need scaling.",
        "Total the shards' squares, all-reduce that number, add the replicated squares and take "
        "the root. Multiply every gradient in place by max_norm over that, capped at 1.",
    ),
]
