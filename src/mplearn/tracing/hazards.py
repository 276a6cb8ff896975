"""Things that finished here, but can hang or corrupt on a real backend."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from mplearn.tracing.events import Event
from mplearn.tracing.hang_summary import HangSummary
from mplearn.tracing.locations import Location
from mplearn.wording import format_ranks, paragraph


@dataclass(frozen=True)
class Hazard:
    kind: str
    ranks: tuple[int, ...]
    location: Location
    message: str
    fails_on: str
    fix: str
    _hang: HangSummary | None = field(default=None, repr=False, compare=False)  # of a wait cycle

    @classmethod
    def at(cls, event: Event, kind: str, message: str, fails_on: str, fix: str) -> Hazard:
        return cls(kind, (event.rank,), event.location, message, fails_on, fix)

    def __str__(self) -> str:
        where = (
            [] if self._hang else [f"  {format_ranks(self.ranks)}  {self.location.with_source()}"]
        )
        headline, *details = self.message.split("\n")
        lines = [headline, *where, *details, f"Fails on: {self.fails_on}.", f"Fix: {self.fix}"]
        return paragraph("\n".join(lines))


def merge(hazards: Iterable[Hazard]) -> list[Hazard]:
    """One hazard for each kind and line, however many ranks and iterations met it."""
    first: dict[tuple[str, Location], Hazard] = {}
    ranks: dict[tuple[str, Location], set[int]] = {}
    for hazard in hazards:
        key = hazard.kind, hazard.location
        first.setdefault(key, hazard)
        ranks.setdefault(key, set()).update(hazard.ranks)
    return [replace(hazard, ranks=tuple(sorted(ranks[key]))) for key, hazard in first.items()]
