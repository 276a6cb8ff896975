"""Let the last rank stand in for the middle ones, so that a deep model is measured in less time.

With DDP or FSDP on the whole world, all ranks do the same work. So at the first forward pass they
meet, and if they hold equally much memory, only the first and the last go on. Each later call of
the last rank is copied for those that have left. If anything fails, the run is repeated in full.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from mplearn.errors import Error
from mplearn.tracing.events import Event
from mplearn.tracing.watches import Sighting

_MEETING = "mirroring"


@dataclass
class MirroringAllowed:
    was_tried: bool = False


@dataclass(frozen=True)
class ReadyToMirror(Sighting):
    live_bytes: int


def meeting_of(rank: int, world_size: int) -> Event:
    """Like the creation of a group, it is not in the trace."""
    return Event(rank, -1, "new_group", _MEETING, tuple(range(world_size)), _MEETING, ())


def can_be_mirrored(event: Event, world_size: int) -> bool:
    is_symmetric = event.root in (None, 0) and len(event.gives) <= 1 and len(event.takes) <= 1
    return is_symmetric and len(event.group) == world_size and not event.is_transfer


class Mirror:
    """The network's part."""

    def __init__(self, world_size: int, allowed: MirroringAllowed | None) -> None:
        self.ranks = range(0)  # those that have left
        self._world_size, self._allowed = world_size, allowed
        self._live_bytes: dict[int, int] = {}

    def note(self, ready: ReadyToMirror) -> None:
        assert self._allowed
        self._allowed.was_tried = True
        self._live_bytes[ready.rank] = ready.live_bytes

    def starts_at(self, matched: Event) -> bool:
        if matched.call != _MEETING or len({n for r, n in self._live_bytes.items() if r}) > 1:
            return False
        self.ranks = range(1, self._world_size - 1)
        return True

    def copies_of(self, event: Event) -> list[Event]:
        if self.ranks and not can_be_mirrored(event, self._world_size):
            raise Error(f"This {event.call} needs the ranks that have left.")
        is_last = event.rank == self._world_size - 1
        return [replace(event, rank=rank) for rank in self.ranks] if is_last else []
