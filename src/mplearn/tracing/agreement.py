"""Check that calls which belong together describe the same operation."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from mplearn.errors import MismatchError
from mplearn.tracing.call_tables import call_table, meeting_table
from mplearn.tracing.diagnosis import describe_skip
from mplearn.tracing.different_calls import explain
from mplearn.tracing.events import Event, Shape
from mplearn.tracing.hang_summary import summarize_hang
from mplearn.tracing.history import Histories
from mplearn.tracing.purposes import fix_for_purpose, is_torchs
from mplearn.tracing.strides import check_strides
from mplearn.tracing.unlike import differ_in_line, differ_in_purpose
from mplearn.wording import format_tensor, paragraph

_FAILS_ON = "gloo (an abort or wrong numbers) and NCCL (a hang or wrong numbers)"
_CAN_HANG = "gloo and NCCL, with a hang, an abort or wrong numbers"
# By `MismatchError.cause`: what the ranks disagree about, and the fix.
_MISMATCHES = {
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
_DIFFERENT_CALLS = "Different calls meet: the ranks disagree about which collective to run."
_MAY_HAVE_SKIPPED = (
    "Collectives are matched only by their order. A rank may have skipped one, or made one more "
    "than the others."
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

    rows = (call_table if events[0].is_transfer else meeting_table)(events, describe)
    others = [] if events[0].is_transfer else events[1:]
    skipped = describe_skip(events[0], traces)
    earlier, advice = explain(events, traces)
    evidence = [earlier or skipped, *advice.evidence]
    is_sure = bool(earlier) or any(differ_in_purpose(events[0], other) for other in others)
    if is_sure or skipped or any(differ_in_line(events[0], other) for other in others):
        # The calls were never meant to match, so making their buffers agree would hide the mistake.
        headline, fix, fails_on = _DIFFERENT_CALLS, advice.fix, _CAN_HANG
        detail = "" if any(evidence) or is_sure else _MAY_HAVE_SKIPPED
        cause = "skipped_collective" if skipped else "collective_mismatch" if is_sure else cause
    else:
        subject, fix = _MISMATCHES[cause]
        headline, evidence = f"The ranks disagree about {subject}.", []
        if torchs := next(filter(is_torchs, events), None):
            fix = fix_for_purpose(torchs)
        elif cause == "shape_mismatch" and events[0].is_transfer:
            fix = _P2P_SHAPE
        elif others and len({event.stack for event in events}) > 1:
            detail = f"{detail}\n{_OTHER_LINES}".lstrip()
        if cause == "root_mismatch":
            fails_on = _CAN_HANG
    lines = [headline, rows, detail, *evidence, f"Fails on: {fails_on}.", f"Fix: {fix}"]
    text, ranks = paragraph("\n".join(filter(None, lines))), tuple(e.rank for e in events)
    error = MismatchError(text, ranks, cause)
    error._hang = summarize_hang("These calls are matched, but differ", events, traces)
    return error
