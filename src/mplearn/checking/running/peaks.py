"""The most memory that a rank needs for one step, and what it is spent on at that moment."""

from __future__ import annotations

from dataclasses import dataclass

from mplearn.performance.meter import current_meter
from mplearn.performance.usage import Kernel, MemoryLevel


@dataclass(frozen=True)
class Peak:
    bytes: int
    held_bytes: int  # the part that the module held before the step
    saved_bytes: int  # the part that autograd keeps for backward
    phase: str


def peak_since_restart(held_bytes: int) -> Peak | None:
    """On a rank: `held_bytes`, plus the most that memory has grown. None if nothing is measured.

    Growth is what counts, since the rank also holds the whole reference and everyone's inputs.
    """
    meter = current_meter()
    if meter is None:
        return None
    steps = meter.usage()._steps
    levels = [(place, step) for place, step in enumerate(steps) if isinstance(step, MemoryLevel)]
    place, highest = max(levels, key=lambda pair: pair[1].live)
    growth = highest.live - levels[0][1].live
    # A kernel's outputs are allocated before it runs, so the next kernel is the one that needs them.
    nearest = (*steps[place:], *reversed(steps[:place]))
    phase = next((step.phase for step in nearest if isinstance(step, Kernel)), "forward")
    return Peak(held_bytes + growth, held_bytes, min(highest.saved, growth), phase)
