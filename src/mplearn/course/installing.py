"""Copy the course out of the package, and restore one notebook. Neither loses a learner's work."""

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mplearn.course import handouts, notebooks, progress, released_cells
from mplearn.course.catalogue import LESSON_OF, LESSONS, MILESTONES, PROJECT
from mplearn.course.folders import STATE, shipped
from mplearn.course.notebooks import write_atomically
from mplearn.course.project.folder import restart
from mplearn.course.project.sources import files_after
from mplearn.errors import UsageError

FORMAT = 2
BACKUPS = Path(STATE, "backups")

# {"format": 2, "files": {path: its SHA-256}, "cells": {path: its fingerprint}}, as they were written.
_RECORD = Path(STATE, "installed.json")
_LINK = re.compile(r"(?<!!)\[([^][]+)\]\((\.\./[^()#\s]+)(?:#[^()\s]*)?\)")


@dataclass
class Installation:
    written: list[str] = field(default_factory=list)
    current: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # these differ, and are the learner's
    backed_up: list[str] = field(default_factory=list)  # written, over a copy that was only run


@dataclass
class _Record:
    digests: dict[str, str] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)  # of notebooks only


def install(folder: Path, solutions: bool = True) -> Installation:
    """Write what is missing, and update what nobody has edited since an earlier `install`."""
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
            _install_file(folder, name, content, record, outcome)
        saved = {"format": FORMAT, "files": record.digests, "cells": record.fingerprints}
        write_atomically(folder / _RECORD, json.dumps(saved, indent=1).encode())
    except OSError as error:
        raise UsageError(
            f"Cannot write {error.filename or folder}: {error.strerror}. Fix that and run this "
            "again, or name another folder."
        ) from None
    return outcome


def _install_file(
    folder: Path, name: str, content: bytes, record: _Record, outcome: Installation
) -> None:
    path, wanted, written = folder / name, _digest(content), record.digests.get(name)
    found = _digest(path.read_bytes()) if path.is_file() else None
    cells = notebooks.fingerprint(json.loads(content)) if name.endswith(".ipynb") else None
    if found == wanted:
        outcome.current.append(name)
    elif path.is_symlink():
        outcome.kept.append(name)
        return
    elif not path.exists() or (found and found == written):
        write_atomically(path, content)
        outcome.written.append(name)
    elif not (cells and _has_cells(path, record.fingerprints.get(name), cells)):
        outcome.kept.append(name)
        return
    elif written == wanted:  # nothing is new, so the learner's outputs can stay
        outcome.current.append(name)
    else:  # its outputs may be expensive to make again, for example on rented GPUs
        backup = handouts.backup_name(path, (folder / BACKUPS / name).parent)
        write_atomically(backup, path.read_bytes())
        write_atomically(path, content)
        outcome.written.append(name)
        outcome.backed_up.append(name)
    record.digests[name] = wanted
    if cells:
        record.fingerprints[name] = cells


def _has_cells(path: Path, *fingerprints: str | None) -> bool:
    """Opening, running and saving a notebook change its bytes, but not its cells."""
    try:
        return notebooks.fingerprint(notebooks.load(path)) in fingerprints
    except UsageError:
        return False


def reset(course: Path, name: str) -> tuple[Path, Path | None]:
    """Restore a lesson's exercise notebook, or the project. Gives its path, and the old one's."""
    if (stem := Path(name).name) in (PROJECT, *MILESTONES):
        return restart(course, stem if stem in MILESTONES else next(iter(MILESTONES)))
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
        f"a name such as {lessons[1]}. For the project, give {PROJECT} or a milestone such as "
        f"{PROJECT}_3."
    )


def _files(solutions: bool) -> Iterator[tuple[str, bytes]]:
    source, files = shipped(), {}
    for top in ("notebooks", "docs", *(["solutions"] if solutions else [])):
        for path in sorted((source / top).rglob("*")):
            parts = path.relative_to(source).parts
            if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in parts):
                files["/".join(parts)] = path.read_bytes()
    for path in sorted((source / "solutions").glob("*.ipynb")):
        files[f"exercises/{path.name}"] = _handout(path.stem)
    files |= {f"exercises/{PROJECT}/{name}": content for name, content in files_after(0).items()}
    paths = {*files, *map(posixpath.dirname, files)}
    for name, content in files.items():
        yield name, _without_dead_links(name, content, paths) if name.endswith(".md") else content


def _without_dead_links(name: str, page: bytes, installed: Collection[str]) -> bytes:
    """A link to a file that a learner's folder lacks, such as a test, becomes that file's name."""

    def replace(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(name), link[2]))
        return link[0] if target in installed else f"{link[1]} (`{target}` in mplearn's repository)"

    parts = re.split(r"(?ms)(^```.*?^```)", page.decode())  # the odd ones are code
    parts[::2] = [_LINK.sub(replace, prose) for prose in parts[::2]]
    return "".join(parts).encode()


def _handout(lesson: str) -> bytes:
    solution = notebooks.load(shipped() / "solutions" / f"{lesson}.ipynb")
    return notebooks.to_bytes(handouts.without_answers(solution))


def _read_record(folder: Path) -> _Record:
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        if record["format"] == 1:
            return _Record(dict(record["files"]), dict(released_cells.FINGERPRINTS))
        if record["format"] == FORMAT:
            return _Record(dict(record["files"]), dict(record["cells"]))
    except (OSError, ValueError, KeyError, TypeError):
        return _Record()  # then every file that differs counts as the learner's
    raise UsageError(f"{folder} was made by a newer mplearn. Update mplearn.")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
