"""Check that every rank creates every group, in one order."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from mplearn.errors import MismatchError
from mplearn.layout import Cluster
from mplearn.simulator.network import Network
from mplearn.simulator.scheduler import Scheduler
from mplearn.torch_internals.groups import asked_backends
from mplearn.tracing.diagnosis import call_rows
from mplearn.tracing.events import Event
from mplearn.tracing.hazards import Hazard
from mplearn.tracing.locations import own_lines, walk
from mplearn.wording import count, format_ranks, paragraph, table

_FIX = (
    "Every rank must call dist.new_group for every group, in one order, also for groups that it "
    "is not in. Create them all in a loop, and keep your own."
)


class GroupCreations:
    """torch names a group by counting the rank's `new_group` calls, and members meet by name."""

    def __init__(
        self, scheduler: Scheduler, network: Network, cluster: Cluster, own_group: bool
    ) -> None:
        self._scheduler, self._network, self._cluster = scheduler, network, cluster
        self._own_group, self._everyone = own_group, tuple(range(cluster.world_size))
        self._creations: defaultdict[tuple[int, str], dict[int, Event]] = defaultdict(dict)
        self._worlds_started = Counter[int]()  # by rank. Each new world counts its groups afresh

    def note(self, name: str, members: tuple[int, ...], claimed_rank: int, size: int) -> None:
        """Hear of a new group. No `members` means a new default group."""
        rank = self._network.running_rank()
        if not members:
            self._worlds_started[rank] += 1
            if self._own_group:
                self._start_world(rank, claimed_rank, size)
            return
        event = replace(_creation(rank, "new_group", members, name), backend=asked_backends()[1])
        by_rank = self._creations[self._worlds_started[rank], name]
        by_rank[rank] = event
        if members != next(iter(by_rank.values())).group:
            self._scheduler.fail(_disagreement(name, list(by_rank.values())))
        if rank in members:
            self._network.meet(event)

    def _start_world(self, rank: int, claimed_rank: int, size: int) -> None:
        cluster = self._cluster
        event = _creation(rank, "init_process_group", self._everyone, "0")
        if size != cluster.world_size:
            message = (
                f"The script starts a world of {count(size, 'rank')}, but this run has "
                f"{count(cluster.world_size, 'rank')}."
            )
            fix = f"Leave `world_size` out, so that torch reads WORLD_SIZE, or run with -n {size}."
            cause = "wrong_world_size"
        elif claimed_rank != rank:
            message = (
                f"Rank {rank} calls itself rank {claimed_rank}, so two processes have one rank."
            )
            fix, cause = "Leave `rank` out, so that torch reads RANK.", "duplicate_rank"
            if claimed_rank == cluster.local_rank(rank):
                fix = f"That is its LOCAL_RANK, which starts from 0 on every node. {fix}"
        else:
            self._network.meet(event)
            return
        text = str(
            Hazard.at(event, "error", message, "gloo and NCCL, with a hang or an error", fix)
        )
        self._scheduler.fail(MismatchError(text, (rank,), cause))

    def hazards(self) -> Iterator[Hazard]:
        for (_, name), by_rank in self._creations.items():
            # A group made with `use_local_synchronization` is named by a hash, and is exempt.
            if name.isdigit() and len(by_rank) < self._cluster.world_size:
                absent = set(range(self._cluster.world_size)) - by_rank.keys()
                message = f"This group is never created on {format_ranks(absent)}."
                for event in by_rank.values():
                    yield Hazard.at(event, "group_creation", message, "NCCL, which can hang", _FIX)


def _creation(rank: int, call: str, members: tuple[int, ...], name: str) -> Event:
    return Event(rank, -1, "new_group", call, members, name, own_lines(walk(sys._getframe())))


def _disagreement(name: str, events: list[Event]) -> MismatchError:
    rows = call_rows(events, lambda event: f"new_group of {format_ranks(event.group)}")
    text = (
        f"The ranks disagree about the members of their new_group number {name}.\n{table(rows)}\n"
        f"Fails on: gloo and NCCL, with a hang or an error.\nFix: {_FIX}"
    )
    ranks = tuple(event.rank for event in events)
    return MismatchError(paragraph(text), ranks, "group_members_mismatch")
