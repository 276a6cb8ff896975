"""Copy the course out of the package, and restore one notebook. Neither loses a learner's work."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mplearn.course import handouts, notebooks, progress
from mplearn.course.catalogue import LESSON_OF, LESSONS
from mplearn.course.folders import STATE, shipped
from mplearn.course.notebooks import write_atomically
from mplearn.errors import UsageError

FORMAT = 1
_RECORD = Path(STATE, "installed.json")  # {"format": 1, "files": {path: its SHA-256 as written}}


@dataclass
class Installation:
    written: list[str] = field(default_factory=list)
    current: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # these differ, and are the learner's


def install(folder: Path, solutions: bool = True) -> Installation:
    """Write what is missing, and update what is still as an earlier `install` left it."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Name a folder for the course.")
    if folder.resolve() == shipped():
        raise UsageError(f"{folder} is the course's own source. Name another folder.")
    if not solutions and (folder / "solutions").exists():
        raise UsageError(f"{folder} has solutions already. Name a new folder for a hand-out.")
    record, outcome = _read_record(folder), Installation()
    try:
        (folder / STATE).mkdir(parents=True, exist_ok=True)
        for name, content in _files(solutions):
            path = folder / name
            found = _digest(path.read_bytes()) if path.is_file() else None
            if found == _digest(content):
                outcome.current.append(name)
            elif path.is_symlink() or (path.exists() and found != record.get(name, "")):
                outcome.kept.append(name)
                continue
            else:
                write_atomically(path, content)
                outcome.written.append(name)
            record[name] = _digest(content)
        write_atomically(
            folder / _RECORD, json.dumps({"format": FORMAT, "files": record}, indent=1).encode()
        )
    except OSError as error:
        raise UsageError(
            f"Cannot write {error.filename or folder}: {error.strerror}. Fix that and run this "
            "again, or name another folder."
        ) from None
    return outcome


def reset(course: Path, name: str) -> tuple[Path, Path | None]:
    """Restore a lesson's exercise notebook. Gives its path, and where the old one is now."""
    lesson = _lesson_called(name)
    path, content = course / "exercises" / f"{lesson}.ipynb", _handout(lesson)
    backup = None
    if os.path.lexists(path) and not (path.is_file() and path.read_bytes() == content):
        backup = handouts.back_up(path)
    write_atomically(path, content)
    for exercise_id in LESSONS[lesson]:
        progress.append(course, exercise_id, "not_started")
    return path, backup


def _lesson_called(name: str) -> str:
    lessons = list(LESSONS)
    stem = Path(name).name.removesuffix(".ipynb")
    for lesson in lessons:
        number, _, topic = lesson.partition("_")
        if stem in (lesson, topic) or (stem.isdecimal() and int(stem) == int(number)):
            return lesson
    if stem in LESSON_OF:
        return LESSON_OF[stem]
    raise UsageError(
        f"There is no lesson {name!r}. Give a number from {lessons[0][:2]} to {lessons[-1][:2]}, or "
        f"a name such as {lessons[1]}."
    )


def _files(solutions: bool) -> Iterator[tuple[str, bytes]]:
    source = shipped()
    for top in ("notebooks", "docs", *(["solutions"] if solutions else [])):
        for path in sorted((source / top).rglob("*")):
            parts = path.relative_to(source).parts
            if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in parts):
                yield "/".join(parts), path.read_bytes()
    for path in sorted((source / "solutions").glob("*.ipynb")):
        yield f"exercises/{path.name}", _handout(path.stem)


def _handout(lesson: str) -> bytes:
    solution = notebooks.load(shipped() / "solutions" / f"{lesson}.ipynb")
    return notebooks.to_bytes(handouts.without_answers(solution))


def _read_record(folder: Path) -> dict[str, str]:
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        version, files = record["format"], dict(record["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}  # then every file that differs counts as the learner's
    if version != FORMAT:
        raise UsageError(f"{folder} was made by a newer mplearn. Update mplearn.")
    return files


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
