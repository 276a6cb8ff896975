"""Check a project's milestones, each in a disposable process. The caller needs no torch."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mplearn.course.results import ExerciseVerdict
from mplearn.course.supervision import Limits, Supervisor, supervise
from mplearn.tracing import watchdog

_TIME_FACTOR = 4  # a milestone is several whole runs, on up to 16 ranks
_IMPORTS = ("mplearn.course.project.checks", "torch._dynamo")  # every optimizer imports dynamo


def examine_project(
    folder: Path,
    exercises: Sequence[str],
    limits: Limits,
    seed: int = 0,
    variables: Mapping[str, str] | None = None,
    interrupted: threading.Event | None = None,
) -> Iterator[ExerciseVerdict]:
    """`limits` are those of one exercise in a notebook."""
    variables = {**(variables or {}), "CUDA_VISIBLE_DEVICES": ""}  # the ranks are simulated
    longer = replace(limits, seconds=_TIME_FACTOR * limits.seconds)
    for name in exercises:
        # A run gives up first, because it can say on which line it was stuck.
        task = functools.partial(_check, name, folder.resolve(), seed, limits.seconds / 2)
        reports, crash = supervise(
            task, longer, variables, _IMPORTS, interrupted or threading.Event()
        )
        if crash:
            advice = "Look for an endless loop, a huge tensor or a call to `os._exit`."
            message = f"{name}: not yet. The check {crash.problem}. {advice}"
            yield ExerciseVerdict(name, "failed", message, ("exception",), ("unknown",))
        else:
            yield reports[0]


def _check(name: str, folder: Path, seed: int, stall: float, supervisor: Supervisor) -> None:
    from mplearn.course.project.checks import check_milestone

    watchdog.time = supervisor.clock  # type: ignore[assignment]  # it leaves out queueing for a core
    supervisor.begin(name)
    supervisor.report(ExerciseVerdict.of(check_milestone(name, folder, seed, stall)))
