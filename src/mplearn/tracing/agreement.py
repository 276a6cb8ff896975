"""Check that calls which belong together describe the same operation."""

from __future__ import annotations

from collections.abc import Sequence

from mplearn.errors import MismatchError
from mplearn.tracing.diagnosis import Histories, call_rows, parting
from mplearn.tracing.events import Event, Shape
from mplearn.tracing.hang_summary import scene_of
from mplearn.wording import format_tensor, paragraph, table

_FAILS_ON = "Fails on: gloo (an abort or wrong numbers) and NCCL (a hang or wrong numbers)."
_ATTRIBUTES = {
    "kind": (
        "which collective this is",
        "Every member must make the same collectives in the same order. Look for one that only "
        "some ranks reach, also in backward.",
    ),
    "dtype": (
        "the dtype",
        "Only bytes travel. Make the buffer with `torch.empty_like` or `dtype=`.",
    ),
    "op": ("the reduction", "Pass the same `op` on every rank."),
    "root": ("the root", "Pass the same `src` or `dst` on every rank. It is a world rank."),
}
_SHAPE_FIX = (
    "No shape travels with the data, so each side must know it beforehand. If the pieces are "
    "uneven, pad them to one size or exchange their sizes first."
)


def check_agreement(events: Sequence[Event], traces: Histories) -> None:
    """Raise `MismatchError` unless a matched set of `events` agrees."""
    first = events[0]
    for attribute in ["dtype"] if first.is_transfer else _ATTRIBUTES:
        if len({getattr(event, attribute) for event in events}) > 1:
            raise _mismatch(events, traces, *_ATTRIBUTES[attribute])
    if misfit := _find_misfit(events):
        raise _mismatch(events, traces, "the shape", _SHAPE_FIX, misfit)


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
    events: Sequence[Event], traces: Histories, subject: str, fix: str, detail: str = ""
) -> MismatchError:
    def describe(event: Event) -> str:
        op = f", {event.op}" if event.op and subject == "the reduction" else ""
        return f"{event.describe()}  {format_tensor(event.shape, event.dtype)}{op}".rstrip()

    lines = [
        f"The ranks disagree about {subject}.",
        table(call_rows(events, describe)),
        detail,
        parting(events[0], traces),
        _FAILS_ON,
        f"Fix: {fix}",
    ]
    error = MismatchError(paragraph("\n".join(filter(None, lines))), tuple(e.rank for e in events))
    error._scene = scene_of("These calls meet, and disagree", events, traces)
    return error
