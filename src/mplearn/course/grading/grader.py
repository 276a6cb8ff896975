"""Grade a class: share the students' notebooks out among examiners, and gather the marks."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from mplearn.checking.comparing import Setting
from mplearn.course.examiner import Examiner, Marks, Paper, Scratch
from mplearn.course.exercises import EXERCISES
from mplearn.course.grading.folders import Notebook, Student, files_to_copy
from mplearn.course.submission import exercises_of
from mplearn.course.supervision import Allowance
from mplearn.errors import UsageError
from mplearn.wording import count

SEEDS = 2**30  # checks add to the seed, and `run` takes none from 2**31

_VARIABLES = {"CUDA_VISIBLE_DEVICES": ""}  # the same grades with and without a GPU
_MERIT = ("not_started", "failed", "passed")
_TRIES = 2  # for a notebook whose examiner dies, which need not be the notebook's doing


@dataclass(frozen=True)
class Terms:
    exercises: list[str]
    seed: int
    allowance: Allowance


@dataclass(frozen=True)
class Score:
    status: str  # as for `mplearn check`, or "missing"
    message: str
    notebook: Path | None = None


@dataclass
class Grade:
    student: Student
    scores: dict[str, Score]  # by exercise
    problems: dict[Path, dict[int, str]] = field(default_factory=dict)  # by notebook and cell

    @property
    def total(self) -> int:
        return sum(score.status == "passed" for score in self.scores.values())


def exercises_that_count(
    students: Sequence[Student], lessons: Sequence[str] = (), exercises: Sequence[str] = ()
) -> list[str]:
    """Those that are named, or else those of every lesson that anyone handed in."""
    if lessons or exercises:
        named = {*exercises_of({_lesson(name) for name in lessons}), *exercises}
        return [name for name in EXERCISES if name in named]
    if handed_in := set().union(*(student.lessons for student in students)):
        return exercises_of(handed_in)
    raise UsageError(
        "No student's folder holds an exercise notebook. Unpack any archives, and give each "
        "student a subfolder."
    )


def _lesson(name: str) -> str:
    """From "4", "04" or "exercises/04_column_and_row.ipynb"."""
    lessons = list(dict.fromkeys(exercise.lesson for exercise in EXERCISES.values()))
    for lesson in lessons:
        if Path(name).stem == lesson or name.zfill(2) == lesson[:2]:
            return lesson
    raise UsageError(
        f"There is no lesson {name!r} with exercises. There are: {', '.join(lessons)}."
    )


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass
class _Job:
    grade: Grade
    notebook: Notebook
    exercises: list[str]
    tries: int = 0
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


def grade_class(students: Sequence[Student], terms: Terms, jobs: int) -> Generator[Grade]:
    """Each student's grade, as soon as it is known. Closing the generator ends every process."""
    waiting: deque[_Job] = deque()
    for student in students:
        grade = Grade(student, {name: _missing(student, name) for name in terms.exercises})
        own = [
            _Job(grade, notebook, exercises)
            for notebook in student.notebooks
            if (exercises := [e for e in exercises_of(notebook.lessons) if e in grade.scores])
        ]
        waiting += own
        if not own:
            yield grade
    busy: dict[Any, _Job] = {}
    with contextlib.ExitStack() as examiners:

        def hire() -> Examiner:
            return examiners.enter_context(contextlib.closing(Examiner(_VARIABLES)))

        try:
            idle = [hire() for _ in range(min(jobs, len(waiting)))]
            while waiting or busy:
                while waiting and idle:
                    examiner = idle.pop()
                    job = busy[examiner] = waiting.popleft()
                    examiner.give(_paper(job, terms))
                ready: Any = wait(list(busy))[0]
                job = busy[ready]
                try:
                    _enter(job, ready.collect())
                    idle.append(ready)
                except UsageError as error:
                    ready.close()
                    idle.append(hire())
                    if job.tries < _TRIES:
                        waiting.appendleft(job)
                    else:
                        _give_up(job, str(error))
                busy.pop(ready).cleanup.close()
                if not any(other.grade is job.grade for other in (*busy.values(), *waiting)):
                    yield job.grade
        finally:
            examiners.close()  # first, so that nothing writes in a folder while it is removed
            for job in busy.values():
                job.cleanup.close()


def _paper(job: _Job, terms: Terms) -> Paper:
    student, path = job.grade.student, job.notebook.path
    job.tries += 1
    temporary = tempfile.TemporaryDirectory(prefix="mplearn-grade-", ignore_cleanup_errors=True)
    copy = Path(job.cleanup.enter_context(temporary)).resolve() / "work"
    files, too_large = files_to_copy(student)
    if too_large:
        student.notes.append(
            f"The scratch copy had no room for {count(len(too_large), 'file')}, "
            f"such as {too_large[-1]}."
        )
    scratch = Scratch(student.folder.resolve(), files, copy)
    # A run gives up first, because it can say on which line it was stuck.
    setting = Setting(seed=terms.seed, timeout=terms.allowance.seconds / 2)
    cells = job.notebook.cells
    return Paper(copy / path.parent, cells, job.exercises, setting, terms.allowance, scratch)


def _missing(student: Student, exercise: str) -> Score:
    lesson = EXERCISES[exercise].lesson
    if damaged := student.unreadable.get(lesson):
        return Score("missing", f"{damaged} cannot be read.")
    return Score("missing", f"No notebook for {lesson} was handed in.")


def _enter(job: _Job, marks: Marks) -> None:
    job.grade.problems[job.notebook.path] = marks.problems
    for verdict in marks.verdicts:
        _keep_best(job.grade, verdict.id, Score(verdict.status, verdict.message, job.notebook.path))


def _give_up(job: _Job, reason: str) -> None:
    job.grade.student.warnings.append(f"{job.notebook.path}: {reason}")
    for name in job.exercises:
        _keep_best(job.grade, name, Score("failed", f"{name}: {reason}", job.notebook.path))


def _keep_best(grade: Grade, exercise: str, score: Score) -> None:
    """Of several copies. A tie goes to the first notebook, whichever was finished first."""
    paths: list[Path | None] = [notebook.path for notebook in grade.student.notebooks]

    def merit(score: Score) -> tuple[int, int]:
        if score.status == "missing":
            return -1, 0
        return _MERIT.index(score.status), -paths.index(score.notebook)

    grade.scores[exercise] = max(grade.scores[exercise], score, key=merit)
