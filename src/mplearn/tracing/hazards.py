"""Things that finished here, but can hang or corrupt on a real backend."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace

from mplearn.tracing.events import Event
from mplearn.tracing.hang_summary import HangSummary
from mplearn.tracing.hazard_kinds import BOTH, KINDS
from mplearn.tracing.locations import Location
from mplearn.wording import format_ranks, paragraph

BACKEND_NAMES = {"gloo": "gloo", "nccl": "NCCL"}


@dataclass(frozen=True)
class Hazard:
    kind: str
    ranks: tuple[int, ...]
    location: Location
    message: str
    fails_on: str
    fix: str
    _hang: HangSummary | None = field(default=None, repr=False, compare=False)  # of a wait cycle
    _: KW_ONLY
    backends: tuple[str, ...] = ()  # on which it fails. By default, those of its kind
    asked: str | None = None  # the backend that a script asked for in this call, if that is known

    def __post_init__(self) -> None:
        object.__setattr__(self, "backends", self.backends or KINDS.get(self.kind, BOTH))

    @classmethod
    def at(
        cls,
        event: Event,
        kind: str,
        message: str,
        fails_on: str,
        fix: str,
        backends: tuple[str, ...] = (),
    ) -> Hazard:
        found = cls(kind, (event.rank,), event.location, message, fails_on, fix, backends=backends)
        return replace(found, asked=event.backend)

    @property
    def applies(self) -> bool:
        """False if it fails only on a backend that the script did not ask for in this call."""
        return self.asked is None or self.asked in self.backends

    @property
    def _is_only_a_note(self) -> bool:
        """A script for gloo may later move to NCCL. One for NCCL has no need to run on gloo."""
        return self.asked == "nccl" and not self.applies

    def __str__(self) -> str:
        where = (
            [] if self._hang else [f"  {format_ranks(self.ranks)}  {self.location.with_source()}"]
        )
        headline, *details = self.message.split("\n")
        lines = [headline, *where, *details, f"Fails on: {self.fails_on}.", f"Fix: {self.fix}"]
        if self.asked and not self.applies:
            asked = BACKEND_NAMES[self.asked]
            lines.append(f"This does not apply here: the script asked for {asked}.")
        return paragraph("\n".join(lines))


class HazardLog:
    """Of the hazards that a rank meets at every iteration, it keeps only the first."""

    def __init__(self) -> None:
        self._first: dict[tuple[object, ...], Hazard] = {}

    def add(self, hazard: Hazard) -> None:
        self._first.setdefault((_identity(hazard), hazard.ranks), hazard)

    def __iter__(self) -> Iterator[Hazard]:
        return iter(list(self._first.values()))  # a copy, since another thread may add one

    def __len__(self) -> int:
        return len(self._first)


def merge(hazards: Iterable[Hazard]) -> list[Hazard]:
    """One hazard for each kind and line, however many ranks and iterations met it."""
    first: dict[tuple[object, ...], Hazard] = {}
    ranks: dict[tuple[object, ...], set[int]] = {}
    for hazard in hazards:
        key = _identity(hazard)
        first.setdefault(key, hazard)
        ranks.setdefault(key, set()).update(hazard.ranks)
    return [replace(hazard, ranks=tuple(sorted(ranks[key]))) for key, hazard in first.items()]


def _identity(hazard: Hazard) -> tuple[object, ...]:
    return hazard.kind, hazard.location, hazard.backends, hazard.applies
