"""Grade a class: examine several notebooks at a time, and gather each student's marks."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

from mplearn.checking.comparing import Setting
from mplearn.course.examiner import GradingJob, Marks, Scratch, examine
from mplearn.course.exercises import EXERCISES
from mplearn.course.grading.folders import files_to_copy
from mplearn.course.grading.survey import Notebook, Student
from mplearn.course.submission import exercises_of
from mplearn.course.supervision import Limits
from mplearn.errors import UsageError
from mplearn.wording import count

_MERIT = ("not_started", "failed", "passed")


@dataclass(frozen=True)
class Terms:
    exercises: list[str]
    seed: int
    limits: Limits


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


def grade_class(students: Sequence[Student], terms: Terms, jobs: int) -> Generator[Grade]:
    """Each student's grade, as soon as it is known. Closing the generator ends every process."""
    # The threads only supervise. The notebooks run in processes of their own.
    pool, interrupted = ThreadPoolExecutor(jobs), threading.Event()
    pending: dict[Future[Marks], tuple[Grade, Path, list[str]]] = {}
    try:
        for student in students:
            grade = Grade(student, {name: _missing(student, name) for name in terms.exercises})
            own = [
                (notebook, exercises)
                for notebook in student.notebooks
                if (exercises := [e for e in exercises_of(notebook.lessons) if e in grade.scores])
            ]
            for notebook, exercises in own:
                future = pool.submit(_examine, student, notebook, exercises, terms, interrupted)
                pending[future] = grade, notebook.path, exercises
            if not own:
                yield grade
        for future in as_completed(list(pending)):
            grade, path, exercises = pending.pop(future)
            try:
                _enter(grade, path, future.result())
            except UsageError as error:
                _give_up(grade, path, exercises, str(error))
            if not any(other is grade for other, _, _ in pending.values()):
                yield grade
    finally:
        interrupted.set()
        pool.shutdown(cancel_futures=True)


def _examine(
    student: Student,
    notebook: Notebook,
    exercises: list[str],
    terms: Terms,
    interrupted: threading.Event,
) -> Marks:
    files, too_large = files_to_copy(student.folder)
    if too_large:
        student.notes.append(
            f"The scratch copy had no room for {count(len(too_large), 'file')}, "
            f"such as {too_large[-1]}."
        )
    # A run gives up first, because it can say on which line it was stuck.
    setting = Setting(seed=terms.seed, timeout=terms.limits.seconds / 2)
    with tempfile.TemporaryDirectory(prefix="mplearn-grade-", ignore_cleanup_errors=True) as home:
        scratch = Scratch(student.folder.resolve(), files, Path(home).resolve() / "work")
        folder = scratch.copy / notebook.path.parent
        job = GradingJob(folder, notebook.cells, exercises, setting, terms.limits, scratch)
        try:
            return examine(job, interrupted)
        except UsageError:  # the checker broke down, which need not be this notebook's doing
            return examine(job, interrupted)


def _missing(student: Student, exercise: str) -> Score:
    lesson = EXERCISES[exercise].lesson
    if damaged := student.unreadable.get(lesson):
        return Score("missing", f"{damaged} cannot be read.")
    return Score("missing", f"No notebook for {lesson} was handed in.")


def _enter(grade: Grade, notebook: Path, marks: Marks) -> None:
    grade.problems[notebook] = marks.problems
    for verdict in marks.verdicts:
        _keep_best(grade, verdict.id, Score(verdict.status, verdict.message, notebook))


def _give_up(grade: Grade, notebook: Path, exercises: list[str], reason: str) -> None:
    grade.student.warnings.append(f"{notebook}: {reason}")
    for name in exercises:
        _keep_best(grade, name, Score("failed", f"{name}: {reason}", notebook))


def _keep_best(grade: Grade, exercise: str, score: Score) -> None:
    """Of several copies. A tie goes to the first notebook, whichever was finished first."""
    paths: list[Path | None] = [notebook.path for notebook in grade.student.notebooks]

    def merit(score: Score) -> tuple[int, int]:
        if score.status == "missing":
            return -1, 0
        return _MERIT.index(score.status), -paths.index(score.notebook)

    grade.scores[exercise] = max(grade.scores[exercise], score, key=merit)
