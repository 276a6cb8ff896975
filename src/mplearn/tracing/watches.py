"""How something other than calls is followed: optimizer steps, say, or files.

A `Watch` has two ends, which may be in different processes. Its hooks run on the ranks, and send
sightings. Its `Monitor` is where the calls meet, and gets each rank's sightings and calls in order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from mplearn.tracing.events import Event
from mplearn.tracing.hazards import Hazard


@dataclass(frozen=True)
class Sighting:
    """Something that a rank has done. It may be pickled."""

    rank: int


class Witness(Protocol):
    """A rank, as a watch's hooks see it."""

    number: int
    report: Callable[[Hazard], None]

    def tell(self, sighting: Sighting) -> None: ...


CurrentWitness = Callable[[], Witness | None]  # None on a thread that is no rank's


class Monitor:
    def seen(self, sighting: Sighting) -> None:
        """It gets the sightings of every watch. Raising an `Error` ends the run."""

    def posted(self, event: Event) -> None:
        """A rank has started this call."""

    def matched(self, events: list[Event]) -> None:
        """These calls have met: in their group's order, or as [send, recv]."""

    def hazards(self) -> Iterable[Hazard]:
        """Asked once every rank has returned."""
        return ()


class Watch:
    def hooks(self, current: CurrentWitness) -> Iterable[AbstractContextManager[Any]]:
        """Entered once in each process that has ranks, and left when they have ended."""
        return ()

    def monitor(self, world_size: int) -> Monitor:
        return Monitor()
