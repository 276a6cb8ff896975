from __future__ import annotations

import contextlib
import secrets
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mplearn.cli.files import check_new_file
from mplearn.course.catalogue import ADDED_LATER
from mplearn.course.grading.folders import student_folders
from mplearn.course.submission import exercises_named, exercises_of
from mplearn.errors import UsageError
from mplearn.launch.capacity import cores
from mplearn.tracing.watchdog import Timeouts
from mplearn.wording import count

if TYPE_CHECKING:
    from mplearn.course.grading.grader import Grade
    from mplearn.course.grading.survey import Student

_SEEDS = 2**30  # checks add to the seed, and `run` takes none from 2**31


def _each(what: str) -> typer.models.OptionInfo:
    return typer.Option(help=f"Grade only this {what}. May be repeated.", show_default=False)


def grade(
    folder: Annotated[
        Path, typer.Argument(help="Holds one subfolder for each student.", show_default=False)
    ],
    csv: Annotated[Path, typer.Option(help="The table to write.", show_default=False)],
    feedback: Annotated[
        Path | None,
        typer.Option(help="A new folder for the feedback.", show_default="beside the table"),
    ] = None,
    lesson: Annotated[list[str] | None, _each("lesson, such as 04 or project")] = None,
    exercise: Annotated[list[str] | None, _each("exercise")] = None,
    student: Annotated[list[str] | None, _each("subfolder")] = None,
    seed: Annotated[
        int | None, typer.Option(help="To repeat an earlier grading.", show_default="a fresh one")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds for each cell and each exercise.")] = 30,
    memory: Annotated[int, typer.Option(min=200, max=10**7, help="MB for each notebook.")] = 2000,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, max=64, help="Notebooks at once.", show_default="one a core, up to 8"),
    ] = None,
) -> int:
    """Grade a class's notebooks and projects. This runs their code with your permissions."""
    Timeouts(timeout)
    seed = secrets.randbelow(_SEEDS) if seed is None else seed
    if not 0 <= seed < _SEEDS:
        raise UsageError(f"--seed must be from 0 to {_SEEDS - 1}, not {seed}.")
    feedback = feedback or csv.parent / f"{csv.stem}-feedback"
    folders = _checked_folders(folder, csv, feedback, student or [])
    named = exercises_named(lesson or [], exercise or [])

    from mplearn.course.grading import grader  # only now, since these import torch
    from mplearn.course.grading.reports import Gradebook
    from mplearn.course.grading.survey import survey
    from mplearn.course.supervision import Limits

    students = [survey(path) for path in folders]
    exercises = named or exercises_of(set().union(*(each.lessons for each in students)))
    if not exercises:
        raise UsageError(
            "No student's folder holds an exercise notebook. Unpack any archives, and give each "
            "student a subfolder."
        )
    exercises = [e for e in exercises if e in (exercise or []) or _was_handed_out(e, students)]
    students = [each for each in students if not student or each.name in student]
    terms = grader.Terms(exercises, seed, Limits(timeout, memory * 10**6))

    for stray in sorted(folder.glob("*.ipynb")) + sorted(folder.glob("*.zip")):
        _note(f"mplearn: {stray} is in no student's subfolder, and is not graded.")
    sizes = f"{count(len(students), 'student')} on {count(len(exercises), 'exercise')}"
    _note(f"Grading {sizes}, with --seed {seed}.")
    book = Gradebook(csv, feedback, students, terms)
    grades = grader.grade_class(students, terms, jobs or min(cores(), 8))
    with (
        contextlib.suppress(KeyboardInterrupt),
        _terminated_as_interrupted(),
        contextlib.closing(book),
        contextlib.closing(grades),
        _progress(len(students)) as show,
    ):
        for done in grades:
            book.add(done)
            show(done)
    for each in students:
        for warning in each.warnings:
            _note(f"{each.name}: {warning}")
    where = f"Scores are in {csv}, and feedback in {feedback}."
    if len(book.grades) < len(students):
        _note(f"mplearn: interrupted after {len(book.grades)} of {len(students)} students. {where}")
        return 130
    mean = sum(done.total for done in book.grades.values()) / len(students)
    print(f"Graded {sizes}: {mean:.1f} passed on average. {where}")
    return 0


def _was_handed_out(exercise: str, students: list[Student]) -> bool:
    """A class that got its notebooks before an exercise was added is not graded on it."""
    if exercise not in ADDED_LATER:
        return True
    older = sum(each.has_only_older_notebooks(exercise) for each in students)
    newer = any(exercise in notebook.exercises for each in students for notebook in each.notebooks)
    if older and newer:
        _note(
            f"mplearn: {exercise} is graded, but is not in the notebooks of {count(older, 'student')}."
        )
    elif older:
        _note(f"mplearn: {exercise} is not graded, because every notebook is older than it.")
    return newer or not older


def _checked_folders(folder: Path, csv: Path, feedback: Path, wanted: list[str]) -> list[Path]:
    folders = student_folders(folder)
    if unknown := sorted(set(wanted) - {path.name for path in folders}):
        raise UsageError(
            f"{folder} has no subfolder {unknown[0]!r}. Give --student its exact name."
        )
    if csv.resolve() == feedback.resolve():
        raise UsageError("--csv and --feedback must differ: one is a file, the other a folder.")
    for flag, path in (("--csv", csv), ("--feedback", feedback)):
        if any(path.resolve().is_relative_to(each.resolve()) for each in folders):
            raise UsageError(f"{flag} {path} is in a student's folder. Choose another place.")
        check_new_file(flag, path)
    return folders


@contextlib.contextmanager
def _terminated_as_interrupted() -> Iterator[None]:
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextlib.contextmanager
def _progress(students: int) -> Iterator[Callable[[Grade], None]]:
    """A bar on a terminal, and elsewhere a line for each student."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty())
    task = bar.add_task("", total=students)

    def show(done: Grade) -> None:
        bar.advance(task)
        if bar.disable:
            place = f"[{bar.tasks[0].completed:.0f}/{students}]"
            _note(f"{place} {done.student.name}: {done.total} of {len(done.scores)}")

    with bar:
        yield show


def _note(text: str) -> None:
    from mplearn.course.grading.reports import printable

    print(printable(text), file=sys.stderr, flush=True)
