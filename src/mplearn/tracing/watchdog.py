"""Decide when a run has taken too long, and say so."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from mplearn.errors import RankError, UsageError
from mplearn.tracing.failures import format_stack
from mplearn.tracing.locations import Location
from mplearn.wording import paragraph

EXPLAINING_SECONDS = 5.0  # how long the other ranks may run on: see `Monitor.may_explain`


@dataclass(frozen=True)
class Timeouts:
    """Seconds, or None for no limit."""

    timeout: float | None = None  # for the whole run
    stall: float | None = None  # for a stretch in which no rank communicates

    def __post_init__(self) -> None:
        for name, value in (("timeout", self.timeout), ("stall limit", self.stall)):
            if value is not None and not (isinstance(value, int | float) and 0 < value < 1e9):
                raise UsageError(f"The {name} must be a positive number of seconds, not {value!r}.")


class Watchdog:
    def __init__(self, limits: Timeouts, start_up: float = 0.0) -> None:
        """The limits count from `note_started`, or from `start_up` seconds after now."""
        self.limits = limits
        self._last_progress = time.monotonic()
        self._started = self._last_progress + start_up

    def note_started(self) -> None:
        self._started = min(self._started, time.monotonic())

    def note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def silence(self) -> float:
        return time.monotonic() - self._last_progress

    def has_expired(self) -> bool:
        stalled = min(self.silence(), time.monotonic() - self._started)
        return self._timed_out() or stalled > (self.limits.stall or float("inf"))

    def overrun(self, rank: int, stack: Sequence[Location], others: str = "") -> RankError:
        """The error for a rank that was busy, outside any communication, when time ran out."""
        when, limit = f"at the timeout of {self.limits.timeout or 0:g} s", "the timeout"
        if not self._timed_out():
            when, limit = f"after {self.limits.stall:g} s in which no rank communicated", "--stall"
        lines = [
            f"Rank {rank} was still running {when}.",
            *format_stack(stack),
            others,
            "Fix: Look there for an endless loop, a sleep or a lock. If the work just takes longer, "
            f"raise {limit}.",
        ]
        text = paragraph("\n".join(filter(None, lines)))
        return RankError(text, rank, "\n".join(format_stack(stack)))

    def _timed_out(self) -> bool:
        return time.monotonic() - self._started > (self.limits.timeout or float("inf"))
