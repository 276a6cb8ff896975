"""Find different things of one shape that meet in a collective. No backend notices that."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from mplearn.tracing.call_tables import meeting_table
from mplearn.tracing.contents import contents_named
from mplearn.tracing.different_calls import advise
from mplearn.tracing.events import Event
from mplearn.tracing.hang_summary import summarize_hang
from mplearn.tracing.hazards import Hazard
from mplearn.tracing.source import comes_too
from mplearn.tracing.unlike import are_alike, are_unlike, have_other_keys
from mplearn.tracing.watches import CurrentWitness, Monitor, Watch

_MOST_KEPT = 10_000  # a program may make new names for ever


class UnlikeWatch(Watch):
    def hooks(self, current: CurrentWitness) -> Iterable[AbstractContextManager[Any]]:
        return [contents_named()]

    def monitor(self, world_size: int) -> Monitor:
        return _UnlikeMonitor()


class _UnlikeMonitor(Monitor):
    def __init__(self) -> None:
        # Which members of a group have made a call from these lines, or for this key.
        self._made: dict[tuple[str, Hashable], set[int]] = {}
        self._suspects: dict[Hashable, tuple[Event, Event, list[Event]]] = {}
        self._latest: dict[str, list[Event]] = {}
        self._swapped: set[Hashable] = set()

    def matched(self, events: list[Event]) -> None:
        first = events[0]
        if first.is_transfer or first.kind in ("barrier", "new_group") or len(events) == 1:
            return
        before, self._latest[first.group_name] = self._latest.get(first.group_name), events
        stack, purpose, function = first.stack, first.purpose, first._function
        if all(
            e.stack == stack and e.purpose == purpose and e._function == function for e in events
        ):
            self._note(first, first.group)  # nearly always, so this must be quick
            return
        one = next((event for event in events if not event._may_be_zeros), first)
        for event in events:
            self._note(event, [event.rank])
            if event is not one and _is_suspect(one, event) and len(self._suspects) < _MOST_KEPT:
                case = first.group_name, one.stack, event.stack, are_unlike(one, event), _key(one)
                self._suspects.setdefault(case, (one, event, events))
                if before and _are_swapped(before, events, one, event):
                    self._swapped.add(case)

    def _note(self, event: Event, ranks: Iterable[int]) -> None:
        if len(self._made) < _MOST_KEPT:
            for mark in (event.stack, _key(event)):
                self._made.setdefault((event.group_name, mark), set()).update(ranks)

    def hazards(self) -> Iterator[Hazard]:
        """One for each group: after the first wrong meeting, the later ones may only follow from it."""
        reported = set()
        for case, (one, other, events) in self._suspects.items():
            if one.group_key not in reported and (
                case in self._swapped or self._is_sure(one, other)
            ):
                reported.add(one.group_key)
                yield _hazard(one, other, events)

    def _is_sure(self, one: Event, other: Event) -> bool:
        def also_makes(rank: int, mark: Hashable) -> bool:
            return rank in self._made.get((one.group_name, mark), ())

        if are_unlike(one, other):
            return True
        # Each test asks that the rank makes the other's call on this same group. With a group for
        # each neighbour, one rank's "right" is meant to meet another's "left".
        if have_other_keys(one, other):
            return also_makes(one.rank, _key(other)) and also_makes(other.rank, _key(one))
        return any(
            also_makes(b.rank, a.stack) and comes_too(a.stack, b.stack)
            for a, b in ((one, other), (other, one))
        )


def _key(event: Event) -> str:
    return event.purpose.names[0] if event.purpose and event.role == "entry" else ""


def _is_suspect(one: Event, other: Event) -> bool:
    if other._may_be_zeros and not have_other_keys(one, other):
        return False
    if are_unlike(one, other) or have_other_keys(one, other):
        return True
    return one.stack != other.stack and not are_alike(one, other)


def _are_swapped(before: list[Event], now: list[Event], one: Event, other: Event) -> bool:
    """Whether two branches have the same two reductions, in opposite orders."""
    a, b = (before[now.index(event)] for event in (one, other))
    if not (one.op and a.op) or a._may_be_zeros or b._may_be_zeros:
        return False
    lines = [event.location for event in (a, b, one, other)]
    texts = [line.source.partition("#")[0].strip() for line in lines]
    return len(set(lines)) == 4 and texts[0] == texts[3] != texts[1] == texts[2]


def _hazard(one: Event, other: Event, events: list[Event]) -> Hazard:
    advice = advise([one, other])
    lines = [
        f"Different things meet in this {one.call}. Their shapes are equal, so no backend notices "
        "the mismatch.",
        meeting_table(events),
        *advice.evidence,
    ]
    ranks = tuple(event.rank for event in events)
    fails_on = "every backend, with wrong numbers and no error"
    drawn = summarize_hang("These calls are matched, but differ", events, [()] * (max(ranks) + 1))
    message = "\n".join(lines)
    return Hazard("unlike_calls", ranks, one.location, message, fails_on, advice.fix, drawn)
