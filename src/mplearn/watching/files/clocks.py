"""Vector clocks: which of the other ranks' accesses come before a rank's present point."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from mplearn.tracing.events import Event

# For each rank, the time of its latest access that is known. A clock is never changed, so ranks
# share one until they use a file, and a message then costs almost nothing.
Clock = dict[int, int]

_KEPT_SIGNALS = 4096


def joined(clocks: Iterable[Clock]) -> Clock:
    first, *others = {id(clock): clock for clock in clocks}.values()
    newer: Clock = {}
    for clock in others:
        for rank, time in clock.items():
            if time > (newer.get(rank) or first.get(rank, 0)):
                newer[rank] = time
    return first | newer if newer else first


@dataclass(eq=False, slots=True)
class ClockedCall:
    """One rank's part in a communication."""

    sent: Clock | None = None  # the rank's clock when it started the call
    heard: _Senders | None = None  # whom it hears from, once the call has met its partners
    is_waited: bool = False


@dataclass(eq=False, slots=True)
class _Senders:
    calls: list[ClockedCall]
    clock: Clock | None = None  # once all of them have started


def connect(events: list[Event], calls: list[ClockedCall]) -> None:
    """A message orders only its sender before its receiver."""
    kind, root = events[0].kind, events[0].root
    if kind == "send":
        kind, root = "broadcast", events[0].rank
    if kind in ("broadcast", "scatter"):
        to_root = _Senders([])
        to_others = _Senders([call for event, call in zip(events, calls) if event.rank == root])
    else:
        to_root = _Senders(calls)
        to_others = _Senders([]) if kind in ("reduce", "gather") else to_root
    for event, call in zip(events, calls):
        call.heard = to_root if event.rank == root else to_others


class Clocks:
    """It must be told of everything in the order in which it happened."""

    def __init__(self, world_size: int) -> None:
        nothing: Clock = {}
        self._clocks = [nothing] * world_size
        self._waited: list[list[ClockedCall]] = [[] for _ in range(world_size)]
        self._signals: OrderedDict[Hashable, Clock] = OrderedDict()
        self._old_signals = nothing
        self._lockers: set[int] = set()

    def now(self, rank: int) -> Clock:
        if self._waited[rank]:  # on a real gloo group, a wait is noted before the senders start
            self._waited[rank] = [call for call in self._waited[rank] if not self._hear(rank, call)]
        return self._clocks[rank]

    def tick(self, rank: int, time: int) -> None:
        self._clocks[rank] = self.now(rank) | {rank: time}

    def start(self, rank: int, call: ClockedCall) -> None:
        call.sent = self.now(rank)

    def wait(self, rank: int, call: ClockedCall) -> None:
        self._waited[rank].append(call)

    def signal(self, rank: int, key: Hashable) -> None:
        """A message outside `torch.distributed`'s calls, for whoever observes `key`."""
        clock = self.now(rank)
        self._signals[key] = joined([clock, self._signals.pop(key, self._old_signals)])
        if len(self._signals) > _KEPT_SIGNALS:
            self._old_signals = joined([self._signals.popitem(last=False)[1], self._old_signals])

    def observe(self, rank: int, key: Hashable) -> None:
        self._clocks[rank] = joined([self.now(rank), self._signals.get(key, self._old_signals)])

    def lock(self, rank: int) -> None:
        """Whoever held the lock before has let go of it. All locks count as one."""
        self._lockers.add(rank)
        self._clocks[rank] = joined([self.now(locker) for locker in self._lockers])

    def _hear(self, rank: int, call: ClockedCall) -> bool:
        """Returns whether there is no more to hear."""
        if (senders := call.heard) is None:
            return False
        heard = senders.clock
        if heard is None:
            sent = [each.sent for each in senders.calls if each.sent is not None]
            heard = joined(sent or [{}])
            if len(sent) == len(senders.calls):
                senders.clock, senders.calls = heard, []
        mine = self._clocks[rank]
        if heard and heard is not mine:
            self._clocks[rank] = joined([heard, mine])
        return senders.clock is not None
