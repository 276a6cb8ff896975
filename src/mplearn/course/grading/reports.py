"""What grading writes: the table, each student's feedback, and a record of the whole."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from mplearn.course.grading.folders import RECORD
from mplearn.course.grading.grader import Grade, Terms
from mplearn.course.grading.survey import Student
from mplearn.course.notebooks import write_atomically
from mplearn.version import __version__
from mplearn.wording import table

_LONGEST_MESSAGE = 5000  # characters
_LONGEST_NAME = 240  # bytes, of a file
_SCRATCH = re.compile(r"[^\s'\"]*/mplearn-grade-\w+/work/")
_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?)"
)
_REINTERPRETED = re.compile(
    rf"""[\s=+\-@'\#＝＋－＠].*                          # a formula, an error, or marked already
    | (?![1-9]\d{{0,10}}$)(?=.*\d)[\d\s.,:/%()$€£+-]+   # a number or date, unless it stays the same
    | [\d.,]+e[+-]?\d+
    | [\d:]+\s*[ap]m? | true | false
    | (?=.*\d)[\d\s.,/-]*{_MONTH}[\d\s.,/-]*""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def as_text(name: str) -> str:
    """With an apostrophe before it, if a spreadsheet would run it or make it a number or a date."""
    return f"'{name}" if _REINTERPRETED.fullmatch(name) else name


def printable(text: str) -> str:
    """Students choose names and messages, and neither may steer the instructor's terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


class Gradebook:
    """Each grade is on the disk once it is added, so that even a kill loses none."""

    def __init__(self, csv: Path, feedback: Path, students: Sequence[Student], terms: Terms):
        self.grades: dict[str, Grade] = {}
        self._csv, self._feedback, self._terms = csv, feedback, terms
        self._names = [student.name for student in students]
        # Without a byte-order mark Excel garbles accents. Some other readers stumble over one.
        mark = "" if "".join(self._names).isascii() else "\ufeff"
        self._header = mark + _line(["student", *terms.exercises, "total"])
        feedback.mkdir()
        self._write_record()
        _write(csv, "x", self._header)

    def add(self, grade: Grade) -> None:
        name = grade.student.name
        _write(self._feedback / _file_name(name), "w", feedback_text(grade, self._terms))
        self.grades[name] = grade
        _write(self._csv, "a", _row(grade))

    def close(self) -> None:
        """Put the rows, which came as they were finished, in the order of the names."""
        _replace(self._csv, self._header + "".join(map(_row, self._in_order())))
        self._write_record()

    def _in_order(self) -> list[Grade]:
        return [self.grades[name] for name in self._names if name in self.grades]

    def _write_record(self) -> None:
        record = {
            "format": 1,
            "mplearn": __version__,
            "torch": torch.__version__,
            "seed": self._terms.seed,
            "timeout": self._terms.limits.seconds,
            "memory_bytes": self._terms.limits.memory,
            "complete": len(self.grades) == len(self._names),
            "students": {
                grade.student.name: {name: score.status for name, score in grade.scores.items()}
                for grade in self._in_order()
            },
            "causes": {
                grade.student.name: {name: s.causes for name, s in grade.scores.items() if s.causes}
                for grade in self._in_order()
            },
        }
        _replace(self._feedback / RECORD, json.dumps(record, indent=1) + "\n")


def feedback_text(grade: Grade, terms: Terms) -> str:
    student, rows = grade.student, []
    for name, score in grade.scores.items():
        where = score.message if score.status == "missing" else f"in {score.notebook}"
        rows.append([score.status.replace("_", " "), name, where])
    parts = [f"{student.name}: {grade.total} of {len(grade.scores)} passed", table(rows)]
    for score in grade.scores.values():
        if score.status == "failed":
            is_long = len(score.message) > _LONGEST_MESSAGE
            parts.append(score.message[:_LONGEST_MESSAGE] + " [cut short]" * is_long)
    for path, problems in sorted(grade.problems.items()):
        if problems:
            lines = (f"  Code cell {number} {problem}." for number, problem in problems.items())
            parts.append("\n".join([f"Cells that did not run to their end in {path}:", *lines]))
    notes = [*student.warnings, *dict.fromkeys(student.notes)]
    lessons = [lesson for notebook in student.notebooks for lesson in notebook.lessons]
    if len(set(lessons)) < len(lessons):
        notes.append("A lesson has several notebooks, so each exercise got its best result.")
    if len(student.projects) > 1:
        notes.append("There are several projects, so each milestone got its best result.")
    if notes:
        parts.append("\n".join(["About the files:", *(f"  {note}" for note in notes)]))
    parts.append(
        f"Graded by mplearn {__version__} on torch {torch.__version__}, with --seed {terms.seed}."
    )
    return printable(_SCRATCH.sub("", "\n\n".join(parts))) + "\n"


def _row(grade: Grade) -> str:
    points = [str(int(score.status == "passed")) for score in grade.scores.values()]
    return _line([as_text(grade.student.name), *points, str(grade.total)])


def _line(fields: list[str]) -> str:
    """Unlike Python's csv module, this also quotes what other regions' spreadsheets split at."""
    quoted = (
        '"' + f.replace('"', '""') + '"' if re.search('[,;"\t\r\n]', f) else f for f in fields
    )
    return ",".join(quoted) + "\r\n"


def _file_name(student: str) -> str:
    if len(encoded := os.fsencode(student)) > _LONGEST_NAME:
        student = f"{student[:50]}-{hashlib.sha256(encoded).hexdigest()[:8]}"
    return f"{student}.txt"


def _write(path: Path, mode: str, text: str) -> None:
    with path.open(mode, encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(text)


def _replace(path: Path, text: str) -> None:
    write_atomically(path, text.encode(errors="backslashreplace"))
