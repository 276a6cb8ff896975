"""Check the answers in a notebook: run its cells in a fresh process, then grade what they define."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from nbformat import NotebookNode

from mplearn.checking.comparing import Setting
from mplearn.course import notebooks
from mplearn.course.examiner import GradingJob, examine
from mplearn.course.exercises import EXERCISES, find
from mplearn.course.sessions import Cell, ExerciseVerdict
from mplearn.course.supervision import Limits
from mplearn.errors import UsageError


@dataclass(frozen=True)
class Submission:
    folder: Path
    cells: list[Cell]
    exercises: list[str]

    @classmethod
    def read(cls, path: Path) -> Submission:
        return cls.of(path, notebooks.read(path))

    @classmethod
    def of(cls, path: Path, notebook: NotebookNode) -> Submission:
        lessons = labelled_lessons(notebook) or {path.stem}
        if not (exercises := exercises_of(lessons)):
            raise UsageError(f"{path} holds no exercises. Name a notebook from exercises/.")
        return cls(path.resolve().parent, code_cells(notebook), exercises)

    def check(self, setting: Setting, seconds: float) -> list[ExerciseVerdict]:
        """`seconds` is the limit for each cell and each exercise."""
        job = GradingJob(self.folder, self.cells, self.exercises, setting, Limits(seconds))
        return examine(job).verdicts


def code_cells(notebook: NotebookNode) -> list[Cell]:
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    labels = [str(notebooks.labels(cell).get("exercise")) for cell in code]
    return [
        Cell(number, cell.source, label if label in EXERCISES else None)
        for number, (cell, label) in enumerate(zip(code, labels), 1)
    ]


def labelled_lessons(notebook: NotebookNode) -> set[str]:
    """Lessons, not exercises, so that an answer counts even if its cell was typed again."""
    lessons = {find(cell.exercise).lesson for cell in code_cells(notebook) if cell.exercise}
    lesson = str(notebooks.labels(notebook).get("lesson"))
    return lessons | {lesson} if exercises_of({lesson}) else lessons


def exercises_of(lessons: set[str]) -> list[str]:
    return [exercise.id for exercise in EXERCISES.values() if exercise.lesson in lessons]
