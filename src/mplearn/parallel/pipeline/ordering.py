"""Decide when each rank sends and receives, so that no valid schedule can deadlock.

Put the steps and transfers of all ranks in one line, with each after all that it needs. Let every
rank do its own in that order. Then the first unfinished entry of the line can always finish: its
ranks have nothing left before it. That holds even if every call blocks and no send is buffered, so
it holds on NCCL.
"""

from __future__ import annotations

from typing import NamedTuple

from .schedule import Schedule, Step
from .timing import time_schedule


class Parcel(NamedTuple):
    """What crosses from stage `boundary` to the next, or the gradient of that, on its way back."""

    boundary: int
    microbatch: int
    is_gradient: bool


class Transfer(NamedTuple):
    parcel: Parcel
    source: int
    destination: int


def program_of(
    rank: int, schedule: Schedule, microbatches: int, backward: bool
) -> list[Step | Transfer]:
    """One rank's part of the line, for the first few microbatches. Predicted time gives the order."""
    wanted = Schedule(
        [step for step in row if step.microbatch < microbatches] for row in schedule.steps
    )
    if not backward:
        wanted = Schedule([step for step in row if step.kind == "F"] for row in wanted.steps)
    timing = time_schedule(wanted, *[[1.0] * schedule.stages] * 3, partial=True)
    line: list[tuple[float, bool, Step | Transfer]] = []
    for source, row in enumerate(wanted.steps):
        for step, start, end in zip(row, timing.starts[source], timing.ends[source]):
            if source == rank:
                line.append((start, True, step))
            transfer = _transfer_after(step, source, schedule)
            if transfer and rank in (transfer.source, transfer.destination):
                line.append((end, False, transfer))  # before any step that starts just then
    return [entry for _, _, entry in sorted(line)]


def receiving_early(program: list[Step | Transfer], rank: int) -> list[Step | Transfer]:
    """Start the receives that directly follow a step before it, so that they arrive during it.

    The transfers keep their order. A collective within the step would now queue behind them.
    """
    early: list[Step | Transfer] = []
    for entry in program:
        is_receive = isinstance(entry, Transfer) and entry.destination == rank
        follows_step = bool(early) and isinstance(early[-1], Step)
        early.insert(len(early) - (is_receive and follows_step), entry)
    return early


def _transfer_after(step: Step, source: int, schedule: Schedule) -> Transfer | None:
    to = step.stage + 1 if step.kind == "F" else step.stage - 1
    if step.kind == "W" or not 0 <= to < schedule.stages:
        return None
    destination = schedule.placement[to]
    if destination is None or destination == source:
        return None
    return Transfer(
        Parcel(min(step.stage, to), step.microbatch, to < step.stage), source, destination
    )
