"""Count each rank's forward and backward passes. A pass that makes no call leaves no other trace."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mplearn.torch_internals.graphs import around_every_backward
from mplearn.torch_internals.operators import in_backward
from mplearn.torch_internals.reducers import after_ddp_forward, reducers
from mplearn.tracing.events import Event, PassCounts
from mplearn.tracing.watches import CurrentWitness, Monitor, Sighting, Watch, Witness


@dataclass(frozen=True)
class PassesSoFar(Sighting):
    passes: PassCounts


class _Count(threading.local):  # a rank has a thread to itself
    forward = no_sync = backward = 0
    without_gradient: tuple[str, ...] = ()

    def so_far(self) -> PassCounts:
        return PassCounts(self.forward, self.no_sync, self.backward, self.without_gradient)


_count = _Count()


class PassWatch(Watch):
    """It finds no hazard. It adds the counts to the events, for the report of a hang or a mismatch."""

    def hooks(self, current: CurrentWitness) -> Iterable[contextlib.AbstractContextManager[Any]]:
        def forward(syncs: bool) -> None:
            _count.forward += 1
            _count.no_sync += not syncs

        @contextlib.contextmanager
        def backward(roots: Any) -> Iterator[None]:
            if is_outermost := not in_backward():
                _count.backward += 1
                _count.without_gradient = ()
            yield
            if is_outermost:
                _count.without_gradient = reducers.without_gradient()

        return [after_ddp_forward(forward), around_every_backward(backward)]

    def started(self, rank: Witness, event: Event, inputs: list[Tensor]) -> None:
        if _count.forward or _count.backward:
            object.__setattr__(event, "_passes", _count.so_far())

    def returned(self, rank: Witness) -> None:
        if _count.forward or _count.backward:
            rank.tell(PassesSoFar(rank.number, _count.so_far()))

    def monitor(self, world_size: int) -> Monitor:
        return _PassMonitor()


class _PassMonitor(Monitor):
    """A rank's last call also gets the passes that came after it."""

    def __init__(self) -> None:
        self._last_calls: dict[int, Event] = {}

    def seen(self, sighting: Sighting) -> None:
        if isinstance(sighting, PassesSoFar) and (last := self._last_calls.get(sighting.rank)):
            object.__setattr__(last, "_passes", sighting.passes)

    def posted(self, event: Event) -> None:
        if event.kind != "new_group":
            self._last_calls[event.rank] = event
