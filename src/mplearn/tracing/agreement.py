"""Check that calls which belong together describe the same operation."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from mplearn.errors import MismatchError
from mplearn.tracing.diagnosis import call_rows, describe_skip
from mplearn.tracing.events import Event, Shape
from mplearn.tracing.hang_fixes import SAME_COLLECTIVES
from mplearn.tracing.hang_summary import summarize_hang
from mplearn.tracing.history import Histories
from mplearn.tracing.strides import check_strides
from mplearn.wording import format_tensor, paragraph, table

_FAILS_ON = "gloo (an abort or wrong numbers) and NCCL (a hang or wrong numbers)"
_CAN_HANG = "gloo and NCCL, with a hang, an abort or wrong numbers"
# By `MismatchError.cause`: what the ranks disagree about, and the fix.
_MISMATCHES = {
    "collective_mismatch": (
        "which collective to run",
        f"{SAME_COLLECTIVES} The backward pass can call collectives too.",
    ),
    "dtype_mismatch": (
        "the dtype",
        "Only the bytes are sent, not the dtype. Give the buffer the same dtype on every rank, "
        "with `torch.empty_like` or `dtype=`.",
    ),
    "reduce_op_mismatch": ("the reduction operation", "Pass the same `op` on every rank."),
    "root_mismatch": (
        "the root rank",
        "Pass the same `src` or `dst` on every rank. It is a global rank.",
    ),
    "shape_mismatch": (
        "the shape",
        "Only the bytes are sent, not the shape, so every rank must know the shape before the "
        "call. If the shards are uneven, pad them to one size, or exchange their sizes first.",
    ),
}
_P2P_SHAPE = (
    "Only the bytes are sent, so the receiver must calculate the shape of each message, or be sent "
    "it first. Messages are matched by their order, so also check that both ranks go through them "
    "in the same order."
)
_OTHER_LINES = (
    "The ranks reached this collective from different lines. First check that those lines are "
    "meant to match, because a rank may have skipped a collective."
)
_CAUSE_BY_ATTRIBUTE = {
    "kind": "collective_mismatch",
    "dtype": "dtype_mismatch",
    "op": "reduce_op_mismatch",
    "root": "root_mismatch",
}


def check_agreement(events: Sequence[Event], traces: Histories) -> None:
    """Raise `MismatchError` unless a matched set of `events` agrees."""
    for attribute in ["dtype"] if events[0].is_transfer else _CAUSE_BY_ATTRIBUTE:
        if len({getattr(event, attribute) for event in events}) > 1:
            raise _mismatch(events, traces, _CAUSE_BY_ATTRIBUTE[attribute])
    if misfit := _find_misfit(events):
        raise _mismatch(events, traces, "shape_mismatch", misfit)
    if uneven := _uneven_shards(events):
        raise _mismatch(events, traces, "shape_mismatch", uneven, "gloo and NCCL, which raise")
    check_strides(events)


def _squeezed(shape: Shape) -> Shape:
    return (0,) if 0 in shape else tuple(size for size in shape if size != 1)


def _fit(one: Shape, other: Shape) -> bool:
    """Whether one is the other with some dimensions flattened, as [6, 4] is [2, 3, 4]."""
    fewer, more = sorted((_squeezed(one), _squeezed(other)), key=len)
    ends = [[1, *itertools.accumulate(shape, operator.mul)] for shape in (fewer, more)]
    return ends[0][-1] == ends[1][-1] and set(ends[0]) <= set(ends[1])


def _uneven_shards(events: Sequence[Event]) -> str:
    for event in events if events[0].kind in ("gather", "scatter") else ():
        if len(shapes := sorted({*event.gives, *event.takes})) > 1:
            return (
                f"Every shard of a {event.kind} must have the same shape, but rank {event.rank} "
                f"has both {list(shapes[0])} and {list(shapes[-1])}."
            )
    return ""


def _find_misfit(events: Sequence[Event]) -> str:
    shapes = {shape for event in events for shape in (*event.gives, *event.takes)}
    if len(set(map(_squeezed, shapes))) <= 1:
        return ""
    for i, giver in enumerate(events):
        for j, taker in enumerate(events):
            if giver.gives and taker.takes:
                given, expected = giver.piece_for(j), taker.piece_from(i)
                if not _fit(given, expected):
                    return (
                        f"Rank {giver.rank} sends {list(given)}, "
                        f"but rank {taker.rank} expects {list(expected)}."
                    )
    return ""


def _from_different_lines(events: Sequence[Event]) -> bool:
    return not events[0].is_transfer and len({event.stack for event in events}) > 1


def _mismatch(
    events: Sequence[Event],
    traces: Histories,
    cause: str,
    detail: str = "",
    fails_on: str = _FAILS_ON,
) -> MismatchError:
    def describe(event: Event) -> str:
        op = f", {event.op}" if event.op and cause == "reduce_op_mismatch" else ""
        return f"{event.describe()}  {format_tensor(event.shape, event.dtype)}{op}".rstrip()

    subject, fix = _MISMATCHES[cause]
    skipped = describe_skip(events[0], traces)
    if skipped:  # the calls were never meant to match, so making them agree would hide the mistake
        fix = _MISMATCHES["collective_mismatch"][1]
    elif cause == "shape_mismatch" and events[0].is_transfer:
        fix = _P2P_SHAPE
    elif cause != "collective_mismatch" and _from_different_lines(events):
        detail = f"{detail}\n{_OTHER_LINES}".lstrip()
    if cause in ("collective_mismatch", "root_mismatch"):
        fails_on = _CAN_HANG
    lines = [
        f"The ranks disagree about {subject}.",
        table(call_rows(events, describe)),
        detail,
        skipped,
        f"Fails on: {fails_on}.",
        f"Fix: {fix}",
    ]
    text, ranks = paragraph("\n".join(filter(None, lines))), tuple(e.rank for e in events)
    error = MismatchError(text, ranks, "skipped_collective" if skipped else cause)
    error._hang = summarize_hang("These calls are matched, but differ", events, traces)
    return error
