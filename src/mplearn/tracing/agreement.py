"""Check that calls which belong together describe the same operation."""

from __future__ import annotations

from collections.abc import Sequence

from mplearn.errors import MismatchError
from mplearn.tracing.diagnosis import Histories, call_rows, parting
from mplearn.tracing.events import Event, Shape
from mplearn.tracing.hang_summary import summarize_hang
from mplearn.wording import format_tensor, paragraph, table

_FAILS_ON = "Fails on: gloo (an abort or wrong numbers) and NCCL (a hang or wrong numbers)."
# By `MismatchError.cause`: what the ranks disagree about, and the fix.
_MISMATCHES = {
    "collective_mismatch": (
        "which collective this is",
        "Every member must make the same collectives in the same order. Look for one that only "
        "some ranks reach, also in backward.",
    ),
    "dtype_mismatch": (
        "the dtype",
        "Only bytes travel. Make the buffer with `torch.empty_like` or `dtype=`.",
    ),
    "reduce_op_mismatch": ("the reduction", "Pass the same `op` on every rank."),
    "root_mismatch": (
        "the root",
        "Pass the same `src` or `dst` on every rank. It is a world rank.",
    ),
    "shape_mismatch": (
        "the shape",
        "No shape travels with the data, so each side must know it beforehand. If the pieces are "
        "uneven, pad them to one size or exchange their sizes first.",
    ),
}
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


def _squeezed(shape: Shape) -> Shape:
    return (0,) if 0 in shape else tuple(size for size in shape if size != 1)


def _find_misfit(events: Sequence[Event]) -> str:
    shapes = {shape for event in events for shape in (*event.gives, *event.takes)}
    if len(set(map(_squeezed, shapes))) <= 1:
        return ""
    for i, giver in enumerate(events):
        for j, taker in enumerate(events):
            if giver.gives and taker.takes:
                given, expected = giver.piece_for(j), taker.piece_from(i)
                if _squeezed(given) != _squeezed(expected):
                    return (
                        f"Rank {giver.rank} gives {list(given)} "
                        f"where rank {taker.rank} expects {list(expected)}."
                    )
    return ""


def _mismatch(
    events: Sequence[Event], traces: Histories, cause: str, detail: str = ""
) -> MismatchError:
    def describe(event: Event) -> str:
        op = f", {event.op}" if event.op and cause == "reduce_op_mismatch" else ""
        return f"{event.describe()}  {format_tensor(event.shape, event.dtype)}{op}".rstrip()

    subject, fix = _MISMATCHES[cause]
    skipped = parting(events[0], traces)
    lines = [
        f"The ranks disagree about {subject}.",
        table(call_rows(events, describe)),
        detail,
        skipped,
        _FAILS_ON,
        f"Fix: {fix}",
    ]
    text, ranks = paragraph("\n".join(filter(None, lines))), tuple(e.rank for e in events)
    error = MismatchError(text, ranks, "skipped_collective" if skipped else cause)
    error._hang = summarize_hang("These calls meet, and disagree", events, traces)
    return error
