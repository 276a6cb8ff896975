"""Which exercises a notebook is for, and its code. Finding that out needs no torch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mplearn.course import notebooks
from mplearn.course.catalogue import ADDED_LATER, LESSON_OF, LESSONS, PART_OF, PROJECT, check_id
from mplearn.errors import UsageError


@dataclass(frozen=True)
class Cell:
    number: int  # among the code cells, from 1
    source: str
    exercise: str | None


@dataclass(frozen=True)
class Submission:
    folder: Path  # where its cells run
    cells: list[Cell]
    exercises: list[str]

    @classmethod
    def read(cls, path: Path) -> Submission:
        notebook = notebooks.load(path)
        lessons, cells = labelled_lessons(notebook) or {path.stem}, code_cells(notebook)
        if not (exercises := exercises_in(lessons, cells)):
            raise UsageError(f"{path} holds no exercises. Name a notebook from exercises/.")
        return cls(path.resolve().parent, cells, exercises)

    def notes(self) -> list[str]:
        """How to get each exercise that is newer than the notebook."""
        expected = exercises_of({LESSON_OF[name] for name in self.exercises})
        return [
            f"Your notebook is older than the exercise {name}. To get it, run `mplearn reset "
            f"{LESSON_OF[name][:2]}`. That moves your notebook to exercises/backups/, and counts its "
            "exercises as not started. Then copy your answers into the new notebook, and check them."
            for name in expected
            if name not in self.exercises
        ]


def code_cells(notebook: dict[str, Any]) -> list[Cell]:
    code = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    labels = [str(notebooks.labels(cell).get("exercise")) for cell in code]
    return [
        Cell(number, cell["source"], label if label in LESSON_OF else None)
        for number, (cell, label) in enumerate(zip(code, labels), 1)
    ]


def labelled_lessons(notebook: dict[str, Any]) -> set[str]:
    """Lessons, not exercises, so that an answer counts even if its cell was typed again."""
    lessons = {LESSON_OF[cell.exercise] for cell in code_cells(notebook) if cell.exercise}
    return (lessons | {str(notebooks.labels(notebook).get("lesson"))}) & LESSONS.keys()


def exercises_of(lessons: set[str]) -> list[str]:
    return [name for name, part in PART_OF.items() if part in lessons]


def exercises_in(lessons: set[str], cells: list[Cell]) -> list[str]:
    """Those of a notebook's lessons, except any that were added after it was handed out."""
    return [
        name
        for name in exercises_of(lessons)
        if name not in ADDED_LATER or any(name == c.exercise or name in c.source for c in cells)
    ]


def exercises_named(lessons: Iterable[str], exercises: Iterable[str]) -> list[str]:
    named = {*exercises_of(set(map(_lesson, lessons))), *map(check_id, exercises)}
    return [name for name in PART_OF if name in named]


def _lesson(name: str) -> str:
    """From "4", "04" or "exercises/04_column_and_row.ipynb"."""
    for lesson in (known := [*LESSONS, PROJECT]):
        if Path(name).stem == lesson or name.zfill(2) == lesson[:2]:
            return lesson
    raise UsageError(f"There is no lesson {name!r} with exercises. There are: {', '.join(known)}.")
