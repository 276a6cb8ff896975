"""Which rows of an interleaved QKV matrix a rank should load, and which it might load instead."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mplearn.checking import Budget, Case
from mplearn.checking.comparing import Setting
from mplearn.checking.report import Explanation
from mplearn.course.exercise import GROUPS, FunctionCase, random_tensor
from mplearn.course.exercises import off_limits

_FEATURES, _HEAD_WIDTH = 13, 5
_HEADS = (6, 6), (12, 4), (24, 8), (18, 6)  # query and key heads, for each of GROUPS

_STILL_INTERLEAVED = Explanation(
    "fused_matrix_not_regrouped",
    "has the right heads, still interleaved.",
    "`forward` will split it into all the queries, then the keys, then the values. Regroup it.",
)
_TAKEN_AS_SECTIONS = Explanation(
    "fused_matrix_wrong_layout",
    "is cut as if all the queries came first in the checkpoint.",
    "That is the lesson's layout. Here each key head's queries, key and value lie together.",
)
_ONE_BLOCK = Explanation(
    "fused_matrix_cut_as_block",
    "is regrouped, and then cut as one block.",
    "Rank 0 gets only queries. Take this rank's share of Q, of K and of V, and join those.",
)
_ROWS_NOT_HEADS = Explanation(
    "fused_matrix_cut_by_rows",
    "takes every third row as a query.",
    f"It is whole heads that alternate, and a head has several rows ({_HEAD_WIDTH} here).",
)
_QUERIES_OUT_OF_ORDER = Explanation(
    "query_heads_reordered",
    "has this rank's query heads out of order.",
    "Attention pairs neighbouring query heads with one key head, so those that share a key head "
    "must stay side by side.",
)


def load_fused_qkv(answer: Any, setting: Setting) -> Iterator[Case]:
    for members, (heads, key_heads) in zip(GROUPS, _HEADS):
        right, suspects = _rows(heads, key_heads, len(members))
        rows = (heads + 2 * key_heads) * _HEAD_WIDTH
        for shape in (rows, _FEATURES), (rows,):  # a weight, then a bias
            fused = random_tensor(*shape, setting=setting)
            case = FunctionCase(
                lambda x, group, sizes=(heads, key_heads): answer(x, *sizes, group),  # type: ignore[misc]
                members,
                [fused] * len(members),
                [*fused[right]],
                Budget(forward_calls=0),
                {words: [*fused[wrong]] for words, wrong in suspects.items()},
                off_limits.LAYERS,
            ).run(setting)
            if case.findings:
                break
        what = "bias" if case.findings and len(shape) == 1 else "weight"
        detail = f" (a {what} with {heads} heads and {key_heads} key heads)"
        yield Case(
            case.label + detail * bool(case.findings), case.findings, case.checked, case.costs
        )


def _rows(heads: int, key_heads: int, ranks: int) -> tuple[Tensor, dict[Explanation, Tensor]]:
    """Row numbers, as [rank, row]: the right ones, and those of each known mistake."""
    sharing = heads // key_heads
    rows = torch.arange((heads + 2 * key_heads) * _HEAD_WIDTH)
    q, k, v = rows.view(key_heads, sharing + 2, _HEAD_WIDTH).split([sharing, 1, 1], 1)

    def by_rank(*parts: Tensor) -> Tensor:
        return torch.cat([part.reshape(ranks, -1) for part in parts], 1)

    suspects = {
        _STILL_INTERLEAVED: by_rank(rows),
        _TAKEN_AS_SECTIONS: by_rank(*rows.split([q.numel(), k.numel(), v.numel()])),
        _ONE_BLOCK: by_rank(torch.cat([q.flatten(), k.flatten(), v.flatten()])),
    }
    if sharing == 1:
        suspects[_ROWS_NOT_HEADS] = by_rank(*rows.view(-1, 3).T)
    else:
        suspects[_QUERIES_OUT_OF_ORDER] = by_rank(*q.unbind(1), k, v)
    return by_rank(q, k, v), suspects
