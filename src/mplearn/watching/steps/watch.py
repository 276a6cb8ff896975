"""The watch of optimizer steps and data. Each rank keeps a history, and they are judged at the end."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from mplearn.torch_internals.training_loop import listening
from mplearn.tracing.events import Event
from mplearn.tracing.hazards import Hazard
from mplearn.tracing.watches import CurrentWitness, Monitor, Sighting, Watch, Witness
from mplearn.watching.steps.drift import drift_hazards, find_drifts
from mplearn.watching.steps.history import History, Milestone
from mplearn.watching.steps.links import Links, Traffic
from mplearn.watching.steps.loop import LoopFollower
from mplearn.watching.steps.same_batch import same_batch_hazards
from mplearn.watching.steps.skips import skip_hazards


class StepWatch(Watch):
    def __init__(self) -> None:
        self._loops: dict[int, LoopFollower] = {}

    def hooks(self, current: CurrentWitness) -> Iterator[contextlib.AbstractContextManager[Any]]:
        def loop() -> LoopFollower | None:
            if (rank := current()) is None:
                return None
            if rank.number not in self._loops:
                self._loops[rank.number] = LoopFollower(rank)
            return self._loops[rank.number]

        clean_up = contextlib.ExitStack()
        clean_up.callback(self._loops.clear)
        yield clean_up
        yield listening(loop)

    def started(self, rank: Witness, event: Event, inputs: list[Tensor]) -> None:
        if loop := self._loops.get(rank.number):
            loop.started(event)

    def returned(self, rank: Witness) -> None:
        if loop := self._loops.pop(rank.number, None):
            loop.finish()

    def monitor(self, world_size: int) -> Monitor:
        return StepMonitor()


class StepMonitor(Monitor):
    def __init__(self) -> None:
        self._traffic = Traffic()
        self._histories: dict[int, History] = {}

    def posted(self, event: Event) -> None:
        self._traffic.posted(event)

    def seen(self, sighting: Sighting) -> None:
        if isinstance(sighting, Milestone):
            self._traffic.reached(sighting)
        elif isinstance(sighting, History):
            self._histories[sighting.rank] = sighting

    def hazards(self) -> Iterator[Hazard]:
        if len(histories := self._histories) < 2:
            return
        links = Links(self._traffic)
        drifts = find_drifts(histories, links)
        skips = list(skip_hazards(histories, links, drifts))
        yield from skips
        # After a skipped step, the ranks' step numbers do not correspond.
        skipped = {rank for hazard in skips for rank in hazard.ranks}
        yield from drift_hazards([d for d in drifts if skipped.isdisjoint((d.a.rank, d.b.rank))])
        yield from same_batch_hazards(histories, links)
