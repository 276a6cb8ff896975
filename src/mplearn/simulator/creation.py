"""Check that every rank creates every group, in one order."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from mplearn.errors import DeadlockError, MismatchError
from mplearn.layout import Cluster
from mplearn.torch_internals.groups import asked_backends
from mplearn.tracing.call_tables import call_rows
from mplearn.tracing.events import Event
from mplearn.tracing.hazards import Hazard
from mplearn.tracing.locations import own_lines, walk
from mplearn.wording import count, format_ranks, paragraph, table

_FIX = (
    "Every rank must call dist.new_group for every group, in one order, also for groups that it "
    "is not in. Create them all in a loop, and keep your own."
)


class NewGroup(NamedTuple):
    """One rank's `new_group` or `init_process_group`."""

    event: Event
    claimed_rank: int
    size: int
    address: str | None  # where the ranks of a new world meet, if the program says so

    @classmethod
    def asked_for(
        cls,
        rank: int,
        world_size: int,
        name: str,
        members: tuple[int, ...],
        claimed_rank: int,
        size: int,
        address: str | None,
    ) -> NewGroup:
        call = "new_group" if members else "init_process_group"
        group, name = (members, name) if members else (tuple(range(world_size)), "0")
        event = Event(rank, -1, "new_group", call, group, name, own_lines(walk(sys._getframe())))
        if members:
            event = replace(event, backend=asked_backends()[1])
        return cls(event, claimed_rank, size, address)


class GroupCreations:
    """torch names a group by counting the rank's `new_group` calls, and members meet by name."""

    def __init__(self, cluster: Cluster, spawned: bool) -> None:
        self._cluster, self._spawned = cluster, spawned
        self._creations: defaultdict[tuple[int, str], dict[int, Event]] = defaultdict(dict)
        self._worlds_started = Counter[int]()  # by rank. Each new world counts its groups afresh
        self._first_to_join: dict[int, NewGroup] = {}  # by world

    def note(self, group: NewGroup) -> None:
        """Raises an `Error` if it contradicts another rank's."""
        event = group.event
        if event.call == "init_process_group":
            self._worlds_started[event.rank] += 1
            self._check_identity(group)
            first = self._first_to_join.setdefault(self._worlds_started[event.rank], group)
            if first.address and group.address and first.address != group.address:
                raise _never_meet(sorted([first, group], key=lambda each: each.event.rank))
            return
        by_rank = self._creations[self._worlds_started[event.rank], event.group_name]
        by_rank[event.rank] = event
        if event.group != next(iter(by_rank.values())).group:
            raise _disagreement(event.group_name, [by_rank[rank] for rank in sorted(by_rank)])

    def _check_identity(self, group: NewGroup) -> None:
        cluster, (event, claimed_rank, size, _) = self._cluster, group
        rank = event.rank
        if size != cluster.world_size:
            message = (
                f"The script starts a world of {count(size, 'rank')}, but this run has "
                f"{count(cluster.world_size, 'rank')}."
            )
            fix = f"Leave `world_size` out, so that torch reads WORLD_SIZE, or run with -n {size}."
            if self._spawned:
                fix = (
                    f"Start as many processes as `world_size`, and run with -n {size}. If the script "
                    "takes WORLD_SIZE for the number of nodes, run with "
                    f"-n 1 --gpus {cluster.world_size}."
                )
            cause = "wrong_world_size"
        elif claimed_rank != rank:
            message = (
                f"Rank {rank} calls itself rank {claimed_rank}, so two processes have one rank."
            )
            fix, cause = "Leave `rank` out, so that torch reads RANK.", "duplicate_rank"
            if claimed_rank == cluster.local_rank(rank):
                fix = f"That is its LOCAL_RANK, which starts from 0 on every node. {fix}"
        else:
            return
        text = str(
            Hazard.at(event, "error", message, "gloo and NCCL, with a hang or an error", fix)
        )
        raise MismatchError(text, (rank,), cause)

    def hazards(self) -> Iterator[Hazard]:
        for (_, name), by_rank in self._creations.items():
            # A group made with `use_local_synchronization` is named by a hash, and is exempt.
            if name.isdigit() and len(by_rank) < self._cluster.world_size:
                absent = set(range(self._cluster.world_size)) - by_rank.keys()
                message = f"This group is never created on {format_ranks(absent)}."
                for event in by_rank.values():
                    yield Hazard.at(event, "group_creation", message, "NCCL, which can hang", _FIX)


def _never_meet(groups: list[NewGroup]) -> DeadlockError:
    address = {group.event.rank: group.address for group in groups}
    rows = call_rows([g.event for g in groups], lambda event: f"waits at {address[event.rank]}")
    text = (
        f"The ranks wait for one another at different addresses, so they never meet.\n{table(rows)}\n"
        "Fails on: gloo and NCCL, with a hang in init_process_group.\n"
        "Fix: Choose MASTER_PORT or `init_method` once, before the ranks start, and give the same "
        "one to every rank."
    )
    return DeadlockError(paragraph(text), cause="different_addresses")


def _disagreement(name: str, events: list[Event]) -> MismatchError:
    rows = call_rows(events, lambda event: f"new_group of {format_ranks(event.group)}")
    text = (
        f"The ranks disagree about the members of their new_group number {name}.\n{table(rows)}\n"
        f"Fails on: gloo and NCCL, with a hang or an error.\nFix: {_FIX}"
    )
    ranks = tuple(event.rank for event in events)
    return MismatchError(paragraph(text), ranks, "group_members_mismatch")
