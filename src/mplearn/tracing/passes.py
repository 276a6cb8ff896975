"""Count each rank's forward and backward passes. A pass that makes no call leaves no other trace."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from mplearn.torch_internals.graphs import around_every_backward
from mplearn.torch_internals.operators import in_backward
from mplearn.torch_internals.reducers import after_ddp_forward, reducers
from mplearn.tracing.events import Event, PassCounts
from mplearn.tracing.watches import CurrentWitness, Monitor, Sighting, Watch


@dataclass(frozen=True)
class PassesSoFar(Sighting):
    passes: PassCounts


class _Count(threading.local):  # a rank has a thread to itself
    passes = PassCounts()


class PassWatch(Watch):
    """It finds no hazard. It adds the counts to the events, for the report of a hang or a mismatch."""

    def hooks(self, current: CurrentWitness) -> Iterable[contextlib.AbstractContextManager[Any]]:
        count = _Count()

        def note(**changes: Any) -> None:
            if (passes := count.passes._replace(**changes)) != count.passes and (rank := current()):
                count.passes = passes
                rank.tell(PassesSoFar(rank.number, passes))

        def forward(syncs: bool) -> None:
            note(forward=count.passes.forward + 1, no_sync=count.passes.no_sync + (not syncs))

        @contextlib.contextmanager
        def backward(roots: Any) -> Iterator[None]:
            if is_outermost := not in_backward():
                note(backward=count.passes.backward + 1, without_gradient=())
            yield
            if is_outermost:
                note(without_gradient=reducers.without_gradient())

        return [after_ddp_forward(forward), around_every_backward(backward)]

    def monitor(self, world_size: int) -> Monitor:
        return _PassMonitor()


class _PassMonitor(Monitor):
    def __init__(self) -> None:
        self._passes: dict[int, PassCounts] = {}
        self._last_calls: dict[int, Event] = {}

    def seen(self, sighting: Sighting) -> None:
        if isinstance(sighting, PassesSoFar):
            self._passes[sighting.rank] = sighting.passes
            self._update(sighting.rank)

    def posted(self, event: Event) -> None:
        if event.kind != "new_group":
            self._last_calls[event.rank] = event
            self._update(event.rank)

    def _update(self, rank: int) -> None:
        if rank in self._passes and rank in self._last_calls:
            object.__setattr__(self._last_calls[rank], "_passes", self._passes[rank])
