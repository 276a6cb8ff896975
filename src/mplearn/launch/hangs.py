"""Judge from their messages whether ranks that are processes are stuck, and say where."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from mplearn.errors import Error
from mplearn.launch.messages import Blocked, Position, Posted
from mplearn.simulator.network import Network
from mplearn.tracing import Event
from mplearn.tracing.diagnosis import Wait, wait_table
from mplearn.tracing.watchdog import Watchdog

GRACE_SECONDS = 0.3  # for the message that explains another to arrive
_SILENT_SECONDS = 1.0


class HangJudge:
    """`returned` is the caller's collection of the ranks that have returned, and it grows."""

    def __init__(
        self, network: Network, watchdog: Watchdog, returned: Collection[int], is_simulated: bool
    ) -> None:
        self._network, self._watchdog = network, watchdog
        self._returned, self._is_simulated = returned, is_simulated
        self._answers: Counter[int] = Counter()
        self._blocked: dict[int, int] = {}  # the call that each rank says it waits for
        self._have_threads: set[int] = set()  # a blocking call does not stop all of such a rank
        self._positions: dict[int, Position] = {}

    def note(self, rank: int, message: Posted | Blocked | Position) -> None:
        match message:
            case Posted(is_alone=is_alone):
                (self._have_threads.discard if is_alone else self._have_threads.add)(rank)
                self._blocked.pop(rank, None)
            case Blocked(index, answers):
                if answers == self._answers[rank] or not self._is_simulated:
                    self._blocked[rank] = index
            case Position():
                self._positions[rank] = message

    def note_match(self, event: Event, is_answered: bool) -> None:
        """An answer wakes the rank, whichever call it waits for."""
        self._answers[event.rank] += is_answered
        if is_answered or self._blocked.get(event.rank) == event.index:
            self._blocked.pop(event.rank, None)

    def is_stuck(self, world_size: int) -> bool:
        """Whether the calls so far show that the run cannot finish."""
        running = world_size - len(self._returned)
        if self._is_simulated:
            return len(self._blocked) >= running and len(self.waits()) == running
        # A real backend lets some calls return before their partners arrive.
        if self._watchdog.silence() < _SILENT_SECONDS:
            return False
        blocked = [
            wait
            for rank, wait in self.waits().items()
            if (wait.event.blocking and rank not in self._have_threads) or rank in self._blocked
        ]
        return len(blocked) == running or any(
            any(rank in self._returned for rank in wait.needs)
            for wait in blocked
            if wait.event.peer is not None or not wait.event.is_transfer
        )

    def waits(self, may_guess: bool = False) -> dict[int, Wait]:
        """The call that each unfinished rank waits for. A guess is its oldest with no match."""
        matcher, awaited = self._network.matcher, {}
        if not self._is_simulated or may_guess:
            awaited = {e.rank: e for e in sorted(matcher.unmatched(), key=lambda e: -e.index)}
        for rank, index in self._blocked.items():
            if event := self._network.unmatched(rank, index):
                awaited[rank] = event
        unfinished = sorted(rank for rank in awaited if rank not in self._returned)
        return {rank: Wait(awaited[rank], matcher.missing(awaited[rank])) for rank in unfinished}

    def explain(self, started: Collection[int], world_size: int) -> Error:
        """A deadlock, or else the rank that kept the others waiting until a time limit."""
        is_stuck = self.is_stuck(world_size)
        waits = self.waits(may_guess=not is_stuck)
        busy = [rank for rank in started if rank not in self._returned and rank not in waits]
        if not is_stuck and (busy or not waits or self._watchdog.silence() < GRACE_SECONDS):
            rank = min(busy or [0], key=self._is_in_communication)
            stack = self._positions[rank].stack if rank in self._positions else ()
            others = f"Meanwhile:\n{wait_table(list(waits.values()))}" if waits else ""
            return self._watchdog.overrun(rank, stack, others)
        return self._network.deadlock([wait.event for wait in waits.values()], self._returned)

    def _is_in_communication(self, rank: int) -> bool:
        return rank in self._positions and self._positions[rank].in_communication
