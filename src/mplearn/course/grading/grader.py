"""Grade a class: examine several notebooks at a time, and gather each student's marks."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

from mplearn.checking.comparing import Setting
from mplearn.course.catalogue import LESSON_OF, MILESTONES
from mplearn.course.examiner import GradingJob, Marks, Scratch, examine
from mplearn.course.grading.folders import files_to_copy
from mplearn.course.grading.projects import Project
from mplearn.course.grading.survey import Notebook, Student
from mplearn.course.project.examiner import examine_project
from mplearn.course.results import ExerciseVerdict
from mplearn.course.submission import Submission
from mplearn.course.supervision import Limits
from mplearn.errors import UsageError
from mplearn.wording import count

_MERIT = ("not_started", "failed", "passed")
_TRIES = 2  # for a notebook whose checker breaks down, which need not be the notebook's doing

_entering = threading.Lock()  # one student's notebooks may be finished at the same moment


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
    causes: tuple[str, ...] = ()


@dataclass
class Grade:
    student: Student
    scores: dict[str, Score]  # by exercise
    problems: dict[Path, dict[int, str]] = field(default_factory=dict)  # by notebook and cell

    @property
    def total(self) -> int:
        return sum(score.status == "passed" for score in self.scores.values())


def grade_class(students: Sequence[Student], terms: Terms, jobs: int) -> Generator[Grade]:
    """Each student's grade, as soon as it is known. Closing the generator ends every process."""
    # The threads only supervise. The notebooks run in processes of their own.
    pool, interrupted = ThreadPoolExecutor(jobs), threading.Event()
    pending: dict[Future[None], Grade] = {}
    try:
        for student in students:
            grade = Grade(student, {name: _missing(student, name) for name in terms.exercises})
            own = [n for n in student.works if set(n.exercises) & set(grade.scores)]
            pending |= {pool.submit(_enter, grade, n, terms, interrupted): grade for n in own}
            if not own:
                yield grade
        for future in as_completed(list(pending)):
            grade = pending.pop(future)
            future.result()
            if not any(other is grade for other in pending.values()):
                yield grade
    finally:
        interrupted.set()
        pool.shutdown(cancel_futures=True)


def _enter(
    grade: Grade, work: Notebook | Project, terms: Terms, interrupted: threading.Event
) -> None:
    """Examine one of a student's notebooks or projects, and enter its scores."""
    student, path = grade.student, work.path
    exercises = [name for name in work.exercises if name in grade.scores]
    files, too_large = files_to_copy(student.folder)
    if too_large:
        student.notes.append(
            f"The scratch copy had no room for {count(len(too_large), 'file')}, "
            f"such as {too_large[-1]}."
        )
    with tempfile.TemporaryDirectory(prefix="mplearn-grade-", ignore_cleanup_errors=True) as home:
        scratch = Scratch(student.folder.resolve(), files, Path(home).resolve() / "work")
        for _ in range(_TRIES):
            try:
                marks = _examine(work, exercises, scratch, terms, interrupted)
                break
            except UsageError as error:
                reason = str(error)
        else:
            student.warnings.append(f"{path}: {reason}")
            marks = Marks([ExerciseVerdict(e, "failed", f"{e}: {reason}") for e in exercises], {})
    with _entering:
        grade.problems[path] = marks.problems
        for verdict in marks.verdicts:
            _keep_best(
                grade, verdict.id, Score(verdict.status, verdict.message, path, verdict.causes)
            )


def _examine(
    work: Notebook | Project,
    exercises: list[str],
    scratch: Scratch,
    terms: Terms,
    interrupted: threading.Event,
) -> Marks:
    if isinstance(work, Project):
        scratch.renew()
        folder, variables = scratch.copy / work.path, scratch.variables()
        return Marks(
            [*examine_project(folder, exercises, terms.limits, terms.seed, variables, interrupted)],
            {},
        )
    # A run gives up first, because it can say on which line it was stuck.
    setting = Setting(seed=terms.seed, timeout=terms.limits.seconds / 2)
    submission = Submission(scratch.copy / work.path.parent, work.cells, exercises)
    return examine(GradingJob(submission, setting, terms.limits, scratch), interrupted)


def _missing(student: Student, exercise: str) -> Score:
    if exercise in MILESTONES:
        return Score("missing", "No project was handed in: a folder with its train.py.")
    lesson = LESSON_OF[exercise]
    if damaged := student.unreadable.get(lesson):
        return Score("missing", f"{damaged} cannot be read.")
    if student.has_only_older_notebooks(exercise):
        return Score("missing", f"The notebook for {lesson} is older than this exercise.")
    return Score("missing", f"No notebook for {lesson} was handed in.")


def _keep_best(grade: Grade, exercise: str, score: Score) -> None:
    """Of several copies. A tie goes to the first notebook, whichever was finished first."""
    paths: list[Path | None] = [work.path for work in grade.student.works]

    def merit(score: Score) -> tuple[int, int]:
        if score.status == "missing":
            return -1, 0
        return _MERIT.index(score.status), -paths.index(score.notebook)

    grade.scores[exercise] = max(grade.scores[exercise], score, key=merit)
