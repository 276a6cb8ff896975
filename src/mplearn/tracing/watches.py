"""How something other than calls is followed: optimizer steps, say, or files.

A `Watch` has two ends, which may be in different processes. Its hooks run on the ranks, and send
sightings. Its `Monitor` is where the calls meet, and gets each rank's sightings and calls in order.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from torch import Tensor

from mplearn.tracing.events import Event
from mplearn.tracing.hazards import Hazard


@dataclass(frozen=True)
class Sighting:
    """Something that a rank has done. It may be pickled."""

    rank: int
    # One clock serves all the processes, whose sightings may arrive in another order.
    when: int = field(default_factory=time.monotonic_ns, kw_only=True, compare=False)
    can_wait: ClassVar[bool] = False  # a process may send it later, with its next message


class Witness(Protocol):
    """A rank, as a watch's hooks see it."""

    number: int
    node: int
    is_spawned: bool  # by the script itself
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

    def may_explain(self, rank: int) -> bool:
        """This rank has raised. Whether the others should run on, since they may show why."""
        return False

    def explain(self, rank: int) -> Iterable[Hazard]:
        """The hazards that may have made this rank raise."""
        return ()


class Watch:
    def hooks(self, current: CurrentWitness) -> Iterable[AbstractContextManager[Any]]:
        """Entered once in each process that has ranks, and left when they have ended."""
        return ()

    def started(self, rank: Witness, event: Event, inputs: list[Tensor]) -> None:
        """On the rank, which is about to post this call."""

    def waited(self, rank: Witness, event: Event) -> None:
        """On the rank, which has waited for this call. For a real gloo group, before it is posted."""

    def returned(self, rank: Witness) -> None:
        """On the rank, whose program has ended."""

    def monitor(self, world_size: int) -> Monitor:
        return Monitor()
