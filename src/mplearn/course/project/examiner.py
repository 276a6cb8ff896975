"""Check a project's milestones, each in a disposable process. The caller needs no torch."""

from __future__ import annotations

import functools
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from mplearn.course.project.milestones import MILESTONE_PLANS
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

    def examine(
        name: str, elsewhere: Sequence[int], stop: threading.Event | None
    ) -> ExerciseVerdict:
        # A run gives up first, because it can say on which line it was stuck.
        task = functools.partial(
            _check, name, folder.resolve(), seed, limits.seconds / 2, elsewhere
        )
        # The process may be killed, and then cannot delete its temporary files.
        with tempfile.TemporaryDirectory(prefix="mplearn-", ignore_cleanup_errors=True) as scratch:
            own = {**variables, "TMPDIR": scratch}
            reports, crash = supervise(task, longer, own, _IMPORTS, stop or threading.Event())
        if crash is None:
            return reports[0]
        advice = "Look for an endless loop, a huge tensor or a call to `os._exit`."
        message = f"{name}: not yet. The check {crash.problem}. {advice}"
        return ExerciseVerdict(name, "failed", message, ("exception",), ("unknown",))

    for name in exercises:
        # Whoever can interrupt is grading a class, and has no core to spare.
        if interrupted or not MILESTONE_PLANS[name].is_native:
            yield examine(name, (), interrupted)
            continue
        # DTensor is slow on the simulator, so the largest run goes beside the others.
        *others, largest = range(len(MILESTONE_PLANS[name].runs))
        with ThreadPoolExecutor(1) as pool:
            beside = pool.submit(examine, name, others, stop := threading.Event())
            try:
                verdict = examine(name, [largest], None)
                if verdict.status == "passed" and beside.result().status != "passed":
                    verdict = beside.result()
            finally:
                stop.set()
        yield verdict


def _check(
    name: str,
    folder: Path,
    seed: int,
    stall: float,
    elsewhere: Sequence[int],
    supervisor: Supervisor,
) -> None:
    from mplearn.course.project.checks import check_milestone

    watchdog.time = supervisor.clock  # type: ignore[assignment]  # it leaves out queueing for a core
    supervisor.begin(name)
    supervisor.report(ExerciseVerdict.of(check_milestone(name, folder, seed, stall, elsewhere)))
