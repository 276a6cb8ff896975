"""Each rank's calls. A long run keeps the recent ones, and what a diagnosis needs of the rest."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

from mplearn.tracing.events import Event, GroupKey
from mplearn.tracing.locations import Location

Stacks = Sequence[tuple[Location, ...]]  # of one rank's collectives on one group

LOOK_AHEAD = 64  # how many collectives one rank may have skipped, for `is_ahead` to notice
MOST_COMPARED = 12  # how many different `Stacks` of one group are compared


def is_ahead(one: Stacks, other: Stacks, turn: int) -> bool:
    """Whether `one` is at a line which `other` only reaches at a later turn."""
    return one[turn] != other[turn] and one[turn] in other[turn + 1 : turn + LOOK_AHEAD]


class Histories(list[list[Event]]):
    """By rank. After `forget`, an event's place in its list is not its `index`."""

    def __init__(self, world_size: int) -> None:
        super().__init__([] for _ in range(world_size))
        self.forgotten = 0
        self._counts: list[Counter[tuple[str, int | None, GroupKey]]] = [Counter() for _ in self]
        self._first_transfers: dict[int, Event] = {}
        self._older: defaultdict[GroupKey, _OlderCollectives] = defaultdict(_OlderCollectives)

    def started(
        self, rank: int, kind: str, peer: int | None = None, group: GroupKey | None = None
    ) -> int:
        """How many calls in the whole run. `kind` is "send", "recv" or "collective"."""
        counts = self._counts[rank] + Counter(map(_channel, self[rank]))
        return sum(n for key, n in counts.items() if key == (kind, peer, group or key[2]))

    def first_transfer(self, rank: int) -> Event | None:
        recent = next((event for event in self[rank] if event.is_transfer), None)
        return self._first_transfers.get(rank, recent)

    def collectives(self, group: GroupKey) -> tuple[int, dict[int, list[Event]]]:
        """A turn, and each member's collectives from that turn on. No rank skipped one before it."""
        older = self._older[group]
        if older.show_a_skip:
            return older.first_turn, older.calls
        return older.first_turn, {
            rank: older.calls[rank]
            + [e for e in self[rank] if not e.is_transfer and e.group_key == group]
            for rank in group[1]
        }

    def forget(self, keep: int) -> None:
        """All but each rank's last `keep` calls."""
        groups: set[GroupKey] = set()
        for rank, events in enumerate(self):
            old, events[:] = events[:-keep], events[-keep:]
            self.forgotten += len(old)
            self._counts[rank].update(map(_channel, old))
            for event in old:
                if event.is_transfer:
                    self._first_transfers.setdefault(rank, event)
                elif not (older := self._older[event.group_key]).show_a_skip:
                    older.calls[rank].append(event)
                    groups.add(event.group_key)
        for group in groups:
            self._older[group].trim(self.collectives(group)[1])


class _OlderCollectives:
    """One group's, from `first_turn` on. A skipped one can show much later, so its turns are kept."""

    def __init__(self) -> None:
        self.first_turn, self.show_a_skip = 0, False
        self.calls: defaultdict[int, list[Event]] = defaultdict(list)

    def trim(self, with_recent: dict[int, list[Event]]) -> None:
        stacks = dict.fromkeys(tuple(e.stack for e in calls) for calls in with_recent.values())
        pairs = list(itertools.permutations(list(stacks)[:MOST_COMPARED], 2))
        settled = max(0, min(map(len, stacks)) - LOOK_AHEAD)
        skips = (turn for turn in range(settled) for pair in pairs if is_ahead(*pair, turn))
        turn = next(skips, settled)
        self.show_a_skip = turn < settled
        if not self.show_a_skip:
            turn = min(turn, *(len(self.calls[rank]) for rank in with_recent))
        self.first_turn += turn
        for rank, calls in with_recent.items():
            end = turn + LOOK_AHEAD if self.show_a_skip else len(self.calls[rank])
            self.calls[rank] = calls[turn:end]


def _channel(event: Event) -> tuple[str, int | None, GroupKey]:
    return event.kind if event.is_transfer else "collective", event.peer, event.group_key
