"""The few ranks and calls that explain a hang or a mismatch, ready to be drawn."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from mplearn.tracing.events import Event

_MOST_LANES, EARLIER_CALLS = 6, 3


@dataclass(frozen=True)
class Lane:
    rank: int
    earlier: tuple[Event, ...]
    last: Event | None  # None if the rank has returned
    needs: tuple[int, ...]  # the ranks that it waits for


@dataclass(frozen=True)
class HangSummary:
    title: str
    lanes: tuple[Lane, ...]
    left_out: int  # ranks that are involved and not shown


def summarize_hang(
    title: str,
    stuck: Sequence[Event],
    traces: Sequence[Sequence[Event]],
    needs: Mapping[int, tuple[int, ...]] | None = None,
    returned: Collection[int] = (),
    cycle: Sequence[int] = (),
) -> HangSummary:
    needs = needs or {}
    last: dict[int, Event | None] = {event.rank: event for event in stuck}
    last |= dict.fromkeys(returned)
    # One of each kind of rank first, so that a rank that differs from the rest is always shown.
    kinds = {
        e and (e.kind, e.location, e.shape, e.dtype): rank for rank, e in reversed(last.items())
    }
    in_order = [*cycle[: _MOST_LANES - 2], *cycle[-1:], *kinds.values(), *last]
    lanes = []
    for rank in sorted(list(dict.fromkeys(in_order))[:_MOST_LANES]):
        event = last[rank]
        end = event.index if event and event.index >= 0 else math.inf
        earlier = tuple(e for e in traces[rank] if e.index < end)[-EARLIER_CALLS:]
        lanes.append(Lane(rank, earlier, event, needs.get(rank, ())))
    return HangSummary(title, tuple(lanes), len(last) - len(lanes))
