"""Decide which calls belong together, as backends do: by order, never by name or line.

A rank's k-th collective on a group meets every other member's k-th. A receive meets the oldest
unmatched send with its group, peer and tag.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from mplearn.tracing.events import Event, GroupKey


class Matcher:
    def __init__(self, *, honour_tags: bool = True) -> None:
        self._honour_tags = honour_tags
        self._calls_made: defaultdict[GroupKey, Counter[int]] = defaultdict(Counter)
        self._collectives: dict[tuple[GroupKey, int], dict[int, Event]] = {}
        self._arrivals: dict[tuple[int, int], dict[int, Event]] = {}  # by (rank, event index)
        self._transfers: defaultdict[tuple[object, ...], list[Event]] = defaultdict(list)
        self._last_missing: tuple[object, tuple[int, ...]] = None, ()

    def post(self, event: Event) -> list[Event] | None:
        """Add a call. If it completes a set, return that: in group order, or as [send, recv]."""
        return self._post_transfer(event) if event.is_transfer else self._post_collective(event)

    def missing(self, event: Event) -> tuple[int, ...]:
        """The ranks whose calls an unmatched `event` still needs."""
        if event.is_transfer and event.peer is not None:
            return (event.peer,)
        arrived = self._arrivals.get((event.rank, event.index), {event.rank: event})
        first = next(iter(arrived.values()))
        turn = first.rank, first.index, len(arrived)
        if self._last_missing[0] != turn:  # every member of a large group asks the same question
            self._last_missing = turn, tuple(rank for rank in event.group if rank not in arrived)
        return self._last_missing[1]

    def incomplete(self) -> Iterator[list[Event]]:
        """For each collective that still lacks a member, the calls that it has."""
        for arrived in self._collectives.values():
            yield [arrived[rank] for rank in sorted(arrived)]

    def unmatched(self) -> Iterator[Event]:
        for arrived in self._collectives.values():
            yield from arrived.values()
        for queue in self._transfers.values():
            yield from queue

    def _post_collective(self, event: Event) -> list[Event] | None:
        calls_made = self._calls_made[event.group_key]
        turn = event.group_key, calls_made[event.rank]
        calls_made[event.rank] += 1
        arrived = self._collectives.setdefault(turn, {})
        arrived[event.rank] = event
        self._arrivals[event.rank, event.index] = arrived
        if len(arrived) < len(event.group):
            return None
        del self._collectives[turn]
        for member in arrived.values():
            del self._arrivals[member.rank, member.index]
        return [arrived[rank] for rank in event.group]

    def _post_transfer(self, event: Event) -> list[Event] | None:
        sending = event.kind == "send"
        mailbox = (
            event.group_key,
            event.peer if sending else event.rank,
            event.tag if self._honour_tags else 0,
        )
        other_end = *mailbox, "recv" if sending else "send"
        partners = self._transfers.get(other_end, [])
        for position, partner in enumerate(partners):
            send, recv = (event, partner) if sending else (partner, event)
            if recv.peer in (None, send.rank):
                del partners[position]
                if not partners:  # a program may use a new tag at every step
                    del self._transfers[other_end]
                return [send, recv]
        self._transfers[*mailbox, event.kind].append(event)
        return None
