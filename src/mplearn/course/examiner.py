"""Check one notebook: run its cells in one disposable process, and its answers in others."""

from __future__ import annotations

import contextlib
import functools
import re
import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mplearn.checking.comparing import Setting
from mplearn.course.checks import SKIP_VARIABLE, failed
from mplearn.course.exercise import Exercise
from mplearn.course.exercises import find
from mplearn.course.progress import OFF_VARIABLE
from mplearn.course.results import ExerciseVerdict, Result
from mplearn.course.sessions import CellProblem, PackedAnswer, check_answers, run_cells
from mplearn.course.submission import Cell, Submission
from mplearn.course.supervision import Crash, Limits, Step, Supervisor, supervise
from mplearn.errors import UsageError
from mplearn.launch.processes import rank_imports

_VARIABLES = {
    SKIP_VARIABLE: "1",
    OFF_VARIABLE: "1",
    "MPLBACKEND": "Agg",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the usual way of looking for a GPU spoils later forks
}
_SLOW_IMPORTS = {  # by a word in the notebook that shows the need
    "matplotlib": "matplotlib.pyplot",
    "mplearn.viz": "matplotlib.pyplot",
    "torch.distributed.checkpoint": "torch.distributed.checkpoint",
}

_Runner = Callable[[Callable[[Supervisor], None]], tuple[list[Any], Crash | None]]


def defines(cell: Cell, exercise: Exercise) -> bool:
    return bool(re.search(rf"\b(def|class) +{exercise.answer_name}\b", cell.source))


@dataclass(frozen=True)
class Scratch:
    """A disposable copy of some of a folder's files. Temporary files go beside it."""

    original: Path
    files: list[Path]
    copy: Path

    def renew(self) -> None:
        shutil.rmtree(self.copy, ignore_errors=True)
        for path in self.files:
            (self.copy / path).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):  # a cell that needs the file will say so
                shutil.copyfile(self.original / path, self.copy / path)

    def variables(self) -> dict[str, str]:
        """With no GPU in sight, the grades are the same on every machine."""
        return {"TMPDIR": str(self.copy.parent), "CUDA_VISIBLE_DEVICES": ""}


@dataclass(frozen=True)
class GradingJob:
    """A notebook, and the terms on which it is checked."""

    submission: Submission
    setting: Setting
    limits: Limits
    scratch: Scratch | None = None  # for someone else's notebook, which runs no shell commands


@dataclass(frozen=True)
class Marks:
    verdicts: list[ExerciseVerdict]
    problems: dict[int, str]  # by cell's number


def examine(job: GradingJob, interrupted: threading.Event | None = None) -> Marks:
    """Another thread can set `interrupted`, which acts as Ctrl-C does on the main one."""
    variables = _VARIABLES | (job.scratch.variables() if job.scratch else {})
    code = "\n".join(cell.source for cell in job.submission.cells)
    used = [module for word, module in _SLOW_IMPORTS.items() if word in code]
    imports = [*rank_imports(), "mplearn.course.sessions", *used]

    def run(task: Callable[[Supervisor], None]) -> tuple[list[Any], Crash | None]:
        return supervise(task, job.limits, variables, imports, interrupted or threading.Event())

    try:
        return _mark(job, run)
    except Exception as error:
        problem = str(error) if isinstance(error, UsageError) else f"raised {error!r}"
        raise UsageError(
            f"Cannot run the notebook: the checker {problem}. Try `mplearn doctor`."
        ) from None


def _mark(job: GradingJob, run: _Runner) -> Marks:
    reports, fatal = _run_notebook(job, run)
    problems = {step: problem for step, problem in fatal.items() if isinstance(step, int)}
    problems |= {r.number: r.problem for r in reports if isinstance(r, CellProblem)}
    verdicts = {r.id: r for r in reports if isinstance(r, ExerciseVerdict)}
    verdicts |= {step: _lost(step, why) for step, why in fatal.items() if isinstance(step, str)}
    answers = [r for r in reports if isinstance(r, PackedAnswer)]
    while remaining := [answer for answer in answers if answer.id not in verdicts]:
        # Real backends take seconds to start in each process, so there the answers share one.
        batch = remaining[:1] if job.setting.backend == "sim" else remaining
        reports, crash = run(functools.partial(check_answers, batch, job.setting))
        verdicts |= {verdict.id: verdict for verdict in reports}
        if crash:
            verdicts[str(crash.step)] = _lost(str(crash.step), crash.problem)
    cells, exercises = job.submission.cells, job.submission.exercises
    return Marks(
        [verdicts.get(name) or _undefined(find(name), cells, problems) for name in exercises],
        dict(sorted(problems.items())),
    )


def _run_notebook(job: GradingJob, run: _Runner) -> tuple[list[Any], dict[Step | None, str]]:
    """A step that ends the process is noted, and the notebook runs again without it."""
    fatal: dict[Step | None, str] = {}
    while True:
        if job.scratch:
            job.scratch.renew()
            job.submission.folder.mkdir(parents=True, exist_ok=True)
        cells = [c for c in job.submission.cells if c.number not in fatal and c.source.strip()]
        exercises = [name for name in job.submission.exercises if name not in fatal]
        rest = Submission(job.submission.folder, cells, exercises)
        reports, crash = run(functools.partial(run_cells, rest, not job.scratch))
        if crash is None:
            return reports, fatal
        fatal[crash.step] = crash.problem


def _lost(name: str, problem: str) -> ExerciseVerdict:
    advice = "Look for an endless loop, a huge tensor or a call to exit."
    if problem.startswith("raised"):
        advice = "The answer is checked in a new process. It must not rely on a patched library."
    return ExerciseVerdict.of(failed(find(name), f"{problem}.", advice))


def _undefined(exercise: Exercise, cells: list[Cell], problems: dict[int, str]) -> ExerciseVerdict:
    own = [cell for cell in cells if cell.exercise == exercise.id or defines(cell, exercise)]
    if broken := [cell.number for cell in own if cell.number in problems]:
        advice = f"Code cell {broken[0]} {problems[broken[0]]}."
    elif any(cell.exercise == exercise.id and cell.source.strip() for cell in own):
        advice = f"The answer must be called `{exercise.answer_name}`."
    else:
        return ExerciseVerdict.of(Result(exercise.id, "not_started"))
    return ExerciseVerdict.of(failed(exercise, "is not defined.", advice))
