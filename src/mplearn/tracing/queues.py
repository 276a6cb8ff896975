"""Replay calls in NCCL's queues, a few at a time, and keep only those that have not finished.

NCCL runs the calls of one communicator one after another, and a large send waits for its receive.

A group that is bound with `device_id=` has one communicator. Any other group has one for its
collectives and batches, and one more for each pair of ranks that use unbatched P2P. It makes each
communicator at the first call that needs it, and that call holds the rank until its partners come.
"""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mplearn.tracing.diagnosis import Wait
from mplearn.tracing.events import Event

IsBound = Callable[[Event], bool]


class QueuedCall(NamedTuple):
    event: Event
    group: int  # a number for its group, which is quicker to look up than the members
    meeting: Hashable  # the same for the calls that NCCL would match
    earlier: tuple[Event, ...]  # the rank's last few calls, for the picture of a hang


@dataclass(eq=False, slots=True)
class _Meeting:
    not_started: int
    members: list[tuple[_Launch, Event]] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class _Launch:
    """One call or batch. It starts when the rank's earlier ones in its `queues` have finished."""

    rank: _RankQueues
    queues: tuple[Hashable, ...]
    holds_rank: bool  # no later launch is issued until this one has finished
    batch: int | None
    calls: dict[int, tuple[QueuedCall, _Meeting]] = field(default_factory=dict)  # unfinished
    issued: bool = False
    started: bool = False


class _RankQueues:
    def __init__(self) -> None:
        self.to_come: deque[_Launch] = deque()
        self.unfinished: dict[_Launch, None] = {}  # those that are issued, in that order
        self.queues: defaultdict[Hashable, deque[_Launch]] = defaultdict(deque)
        self.holder: _Launch | None = None
        self.latest: _Launch | None = None
        self.made: set[Hashable] = set()  # communicators

    def heads(self, queues: tuple[Hashable, ...]) -> list[_Launch]:
        return [self.queues[name][0] for name in queues if self.queues.get(name)]

    def ahead_of_next(self, queues: tuple[Hashable, ...]) -> list[_Launch]:
        """What a call that is not added yet must wait for. It may still join the latest batch."""
        ahead = filter(None, [self.holder, *self.heads(queues)])
        return [launch for launch in ahead if launch is not self.latest or launch.batch is None]


class QueueReplay:
    """The outcome depends only on each rank's order of calls, and not on when `add` gets them."""

    def __init__(self, is_bound: IsBound) -> None:
        self._is_bound = is_bound
        self._ranks: defaultdict[int, _RankQueues] = defaultdict(_RankQueues)
        self._incomplete: dict[Hashable, _Meeting] = {}
        self._candidates: deque[_Launch] = deque()  # which may be able to start

    def add(self, call: QueuedCall) -> None:
        """Add a rank's next call, and run all that can run."""
        event, rank = call.event, self._ranks[call.event.rank]
        launch = rank.latest
        if not (launch and event.batch is not None and event.batch == launch.batch):
            launch = rank.latest = self._new_launch(rank, call)
        if not launch.calls:  # it is new, or the earlier calls of its batch have all finished
            launch.issued = launch.started = False
            rank.to_come.append(launch)
        size = 2 if event.is_transfer else len(event.group)
        meeting = self._incomplete.pop(call.meeting, None) or _Meeting(size)
        meeting.members.append((launch, event))
        if len(meeting.members) < size:
            self._incomplete[call.meeting] = meeting
        launch.calls[event.index] = call, meeting
        if launch.started:
            self._arrive(meeting)
        self._issue(rank)
        while self._candidates:
            self._try_to_start(self._candidates.popleft())

    def stuck(self) -> list[tuple[Wait, QueuedCall]]:
        """Each rank's first call that has not finished."""
        found = []
        for _, rank in sorted(self._ranks.items()):
            for launch in itertools.islice(rank.unfinished, 1):
                call, meeting = next(iter(launch.calls.values()))
                arrived = {event.rank for other, event in meeting.members if other.started}
                absent = tuple(member for member in call.event.group if member not in arrived)
                peer = call.event.peer
                found.append((Wait(call.event, absent if peer is None else (peer,)), call))
        return found

    def forget_unreachable(self) -> None:
        """After a deadlock the real run goes on. Drop the launches that pile up behind it."""
        dead = self._deadlocked()
        for rank in self._ranks.values():
            dropped = list(rank.to_come) if rank.holder in dead else []
            blocked: set[tuple[Hashable, ...]] = set()
            for launch in rank.unfinished if dead else ():
                if launch.queues in blocked and not launch.holds_rank:
                    dropped.append(launch)  # it blocks nothing that an earlier one does not
                elif not dead.isdisjoint(rank.heads(launch.queues)):
                    blocked.add(launch.queues)
            for launch in dropped:
                launch.calls.clear()
                rank.unfinished.pop(launch, None)
            if dropped:
                rank.to_come = deque(launch for launch in rank.to_come if launch.calls)
                for name, queue in rank.queues.items():
                    rank.queues[name] = deque(launch for launch in queue if launch.calls)

    def _new_launch(self, rank: _RankQueues, call: QueuedCall) -> _Launch:
        event, bound = call.event, self._is_bound(call.event)
        has_own = event.is_transfer and event.batch is None and not bound
        communicator = call.group, event.peer if has_own else "all"
        # NCCL does not promise that two collectives can run at once, even on different groups.
        queues = (communicator,) if event.is_transfer else (communicator, "collectives")
        holds_rank = event.blocking or not (bound or communicator in rank.made)
        rank.made.add(communicator)
        return _Launch(rank, queues, holds_rank, event.batch)

    def _issue(self, rank: _RankQueues) -> None:
        while rank.to_come and not rank.holder:
            launch = rank.to_come.popleft()
            launch.issued, rank.unfinished[launch] = True, None
            for name in launch.queues:
                rank.queues[name].append(launch)
            self._candidates.append(launch)
            rank.holder = launch if launch.holds_rank else None

    def _try_to_start(self, launch: _Launch) -> None:
        queues = launch.rank.queues
        if not launch.started and all(queues[name][0] is launch for name in launch.queues):
            launch.started = True
            for _, meeting in list(launch.calls.values()):
                self._arrive(meeting)

    def _arrive(self, meeting: _Meeting) -> None:
        meeting.not_started -= 1
        for launch, event in () if meeting.not_started else meeting.members:
            del launch.calls[event.index]
            if not launch.calls:
                self._finish(launch)

    def _finish(self, launch: _Launch) -> None:
        rank = launch.rank
        del rank.unfinished[launch]
        for name in launch.queues:
            rank.queues[name].popleft()
        self._candidates.extend(rank.heads(launch.queues))
        if launch.holds_rank:
            rank.holder = None
            self._issue(rank)

    def _deadlocked(self) -> set[_Launch]:
        """Of the launches that hold a rank or lead a queue, those that no later call can finish."""
        needs = {
            launch: set(self._must_finish_before(launch))
            for rank in list(self._ranks.values())
            for launch in filter(None, [rank.holder, *rank.heads(tuple(rank.queues))])
        }
        dead = set(needs)
        while hopeful := {launch for launch in dead if dead.isdisjoint(needs[launch])}:
            dead -= hopeful
        return dead

    def _must_finish_before(self, launch: _Launch) -> Iterator[_Launch | None]:
        if not launch.started:
            yield from (head for head in launch.rank.heads(launch.queues) if head is not launch)
            return
        for call, meeting in launch.calls.values():
            for partner, _ in meeting.members:
                if not partner.started:
                    yield from (h for h in partner.rank.heads(partner.queues) if h is not partner)
                    yield None if partner.issued else partner.rank.holder
            event, known = call.event, {member.rank for _, member in meeting.members}
            has_a_choice = event.is_transfer and not self._is_bound(event)  # of communicator
            for rank in {event.peer} if event.is_transfer else set(event.group):
                if rank is not None and rank not in known:
                    yield from self._ranks[rank].ahead_of_next(
                        () if has_a_choice else launch.queues
                    )
