"""The grader of `merge_softmax`, which compares with a summary of both blocks' keys at once."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mplearn.checking import Case, Finding
from mplearn.checking.comparing import Setting
from mplearn.checking.judging.first_pass import changed_input
from mplearn.checking.report import InterfaceError
from mplearn.checking.running.ranks import Observation
from mplearn.course.exercise import random_tensor
from mplearn.launch import device

Summary = tuple[Tensor, ...]  # top [..., 1], total [..., 1], weighted [..., d]

_NAMES = "top", "total", "weighted"
_HEADS, _QUERIES, _FIRST, _KEYS, _WIDTH = 2, 7, 3, 8, 5  # the first block has 3 of the 8 keys
_OUT_OF_RANGE = (
    "Something overflows or vanishes: exp(1000) is inf, and exp(−1000) is 0. Subtract the new top "
    "before you take exp, not after."
)
_NO_KEY = (
    "Where neither block has a key, both tops are −inf, and −inf − (−inf) is NaN. Subtract a finite "
    "number there, and still return −inf as the top."
)
_ONE_EMPTY = "A block with no key has top −inf and sums of 0. It must leave the other as it is."
_RESCALE = (
    "Each block's sums are relative to its own top. Multiply both of them, in both blocks, by "
    "exp(that block's top − the new top), and then add."
)


def merge_cases(answer: Any, setting: Setting) -> Iterator[Case]:
    noise = random_tensor(_HEADS, _QUERIES + _WIDTH, _KEYS, setting=setting)
    scores, values = 2 * noise[:, :_QUERIES], noise[:, _QUERIES:].mT
    large, one_empty, both_empty = scores.clone(), scores.clone(), scores.clone()
    large[:, 0] += 1000
    large[:, 1] -= 1000
    large[:, 2, :_FIRST] += 1000
    large[:, 3, _FIRST:] += 1000
    one_empty[:, 0, :_FIRST] = one_empty[:, 1, _FIRST:] = both_empty[:, 2] = -torch.inf
    for label, scores_now, advice in (
        ("ordinary scores", scores, _RESCALE),
        ("scores near ±1000", large, _OUT_OF_RANGE),
        ("one empty block", one_empty, _ONE_EMPTY),
        ("two empty blocks", both_empty, _NO_KEY),
    ):
        a, b, both = (
            _summary(scores_now[..., keys], values[:, keys])
            for keys in (slice(_FIRST), slice(_FIRST, None), slice(None))
        )
        seen, _, findings = setting.observe(partial(_on_rank, answer, a, b), (0,))
        if seen and seen[0].output is not None:
            merged = seen[0].output.split([1, 1, _WIDTH], -1)
            findings += [*_wrong_parts(merged, both, a, b, advice), *changed_input(seen)]
        yield Case(label, findings, list(_NAMES) if seen else [])


def _summary(scores: Tensor, values: Tensor) -> Summary:
    top = scores.amax(-1, keepdim=True)
    terms = (scores - top).exp().nan_to_num()
    return top, terms.sum(-1, keepdim=True), terms @ values


def _on_rank(answer: Any, a: Summary, b: Summary) -> Observation:
    given = [x.to(device(), copy=True) for x in (*a, *b)]
    merged = answer(tuple(given[:3]), tuple(given[3:]))
    parts = merged if isinstance(merged, tuple | list) else [merged]
    shapes = [list(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in parts]
    if shapes != (wanted := [list(x.shape) for x in a]):
        raise InterfaceError(f"Return (top, total, weighted), of shapes {wanted}, not {shapes}.")
    changed = not all(now.cpu().equal(before) for now, before in zip(given, (*a, *b)))
    return Observation(0, torch.cat(parts, -1).detach().double().cpu(), changed_input=changed)


def _wrong_parts(
    merged: Summary, both: Summary, a: Summary, b: Summary, advice: str
) -> Iterator[Finding]:
    def close(x: Tensor, y: Tensor) -> Tensor:
        return x.isclose(y, rtol=1e-9, atol=1e-12)

    for name, mine, right, first, second in zip(_NAMES, merged, both, a, b):
        if not (wrong := ~close(mine, right).all(-1)).any():
            continue
        how = "wrong" if mine.isfinite().all() or name == "top" else "inf or NaN"
        evidence, remedy = f"{how} for {int(wrong.sum())} of {wrong.numel()} queries.", advice
        if name == "top":
            remedy = "Each query's new top is the larger of its own two, and −inf if both are."
        elif close(mine, first + second).all():
            evidence = "the two blocks' sums are added as they are."
        elif name == "weighted" and close(mine, right / both[1]).all():
            evidence = "divided by the total already."
            remedy = "Leave it undivided, or it cannot be merged with a third block."
        yield Finding("wrong_output", name, (0,), evidence, remedy)
