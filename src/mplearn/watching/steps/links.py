"""How ranks work together, as their calls in the first training steps show.

Ranks that exchange activations hold one model between them. Ranks that have the same place in two
such models, and exchange nothing or only gradients, are data-parallel.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal

from mplearn.tracing.events import Event, Shape
from mplearn.watching.steps.history import Milestone

Relation = Literal["data", "tensor", "all_to_all", "ring", "pipeline", "none"]
Ranks = tuple[int, ...]

_KEPT_CALLS = 2048


class Teams:
    """The sets of ranks that some calls connect, directly or through other ranks."""

    def __init__(self, groups: Iterable[Ranks]) -> None:
        self._of: dict[int, Ranks] = {}
        for group in groups:
            team = tuple(sorted({rank for each in {self.of(r) for r in group} for rank in each}))
            self._of |= dict.fromkeys(team, team)

    def of(self, rank: int) -> Ranks:
        return self._of.get(rank, (rank,))

    def join(self, a: int, b: int) -> bool:
        return self.of(a)[0] == self.of(b)[0]


class Traffic:
    """Sorts each rank's calls by the milestones around them."""

    def __init__(self) -> None:
        self.groups: defaultdict[str, set[Ranks]] = defaultdict(set)  # by what they carry
        self.widths: defaultdict[Ranks, set[int]] = defaultdict(set)  # of summed activations
        self.broadcasts: defaultdict[int, Counter[tuple[Ranks, Shape]]] = defaultdict(Counter)
        self.sends_and_receives: set[int] = set()  # as many of each, in a forward pass
        self.transfers_in_backward: set[int] = set()
        self._last: dict[int, Milestone] = {}
        self._calls: defaultdict[int, list[Event]] = defaultdict(list)

    def posted(self, event: Event) -> None:
        if (last := self._last.get(event.rank)) and last.is_last:
            return
        if event.dtype and event.dtype.is_floating_point:
            calls = self._calls[event.rank]
            if len(calls) < _KEPT_CALLS:
                calls.append(event)

    def reached(self, milestone: Milestone) -> None:
        rank = milestone.rank
        last, self._last[rank] = self._last.get(rank), milestone
        calls = self._calls.pop(rank, [])
        if last is None:
            self.broadcasts[rank].update((e.group, e.shape) for e in calls if e.kind == "broadcast")
        if milestone.name == "backward":
            self._note(rank, [e for e in calls if last or e.kind != "broadcast"], True)
        elif milestone.name == "stepped" or (last and last.name == "backward"):
            self._note(rank, calls, False)

    def _note(self, rank: int, calls: list[Event], in_forward: bool) -> None:
        kinds = Counter(event.kind for event in calls)
        if in_forward and kinds["send"] == kinds["recv"] > 0:
            self.sends_and_receives.add(rank)
        for event in calls:
            if event.is_transfer:
                self.groups["p2p"].add((rank, rank if event.peer is None else event.peer))
                if event.phase == "backward":
                    self.transfers_in_backward.add(rank)
            elif event.kind == "all_to_all":
                self.groups["all_to_all"].add(event.group)
            elif math.prod(event.shape) <= 1:  # a loss or a norm
                continue
            elif in_forward and not (event.by_torch and len(event.shape) == 1):  # not FSDP's gather
                self.groups["tensor"].add(event.group)
                if event.kind in ("all_reduce", "reduce_scatter") and len(event.shape) > 1:
                    self.widths[event.group].add(event.shape[-1])
            elif not in_forward:
                self.groups["gradients"].add(event.group)


class Links:
    def __init__(self, traffic: Traffic) -> None:
        groups = traffic.groups
        self.traffic = traffic
        self.stages, self.tensor = Teams(groups["p2p"]), Teams(groups["tensor"])
        self.all_to_all = Teams(groups["all_to_all"])
        self.model = Teams(groups["p2p"] | groups["tensor"] | groups["all_to_all"])
        self.training = Teams(set().union(*groups.values()))

    def place(self, rank: int) -> int:
        return self.model.of(rank).index(rank)

    def relation(self, a: int, b: int) -> Relation:
        if not self.model.join(a, b):
            return "data" if self.place(a) == self.place(b) else "none"
        if self.stages.join(a, b):
            rings = self.traffic.sends_and_receives & self.traffic.transfers_in_backward
            if not rings.issuperset(self.stages.of(a)):
                return "pipeline"
        if self.all_to_all.join(a, b):
            return "all_to_all"
        if self.tensor.join(a, b):
            return "tensor"
        return "ring" if self.stages.join(a, b) else "none"

    def widths(self, a: int, b: int) -> set[int]:
        found = self.traffic.widths.items()
        return {width for group, widths in found if a in group and b in group for width in widths}

    def broadcasts(self, a: int, b: int, shape: Shape) -> int:
        """How many tensors of this shape both have got from one source, before they trained."""
        found = self.traffic.broadcasts[a].items()
        return sum(times for (group, each), times in found if each == shape and b in group)
