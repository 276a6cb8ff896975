"""A learner's `exercises/project/`. Nothing in it is ever overwritten: it goes to `backups/` first."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path

from mplearn.course import progress
from mplearn.course.catalogue import MILESTONES, PROJECT
from mplearn.course.notebooks import write_atomically
from mplearn.course.project.sources import SCRIPT, files_after
from mplearn.errors import UsageError


def project_at(place: object, backend: str = "sim") -> Path:
    """From its folder, or a file in that."""
    if not isinstance(place, str | os.PathLike):
        raise UsageError('A milestone\'s answer is a folder, as in check("project_1", "project").')
    folder = Path(place).parent if Path(place).is_file() else Path(place)
    if not (folder / SCRIPT).is_file():
        what = f"a folder with no {SCRIPT}" if folder.is_dir() else "not there"
        raise UsageError(
            f"{folder} is {what}. Name a notebook, or exercises/{PROJECT}. If you lack that folder, "
            f"run `mplearn reset {PROJECT}`."
        )
    if backend != "sim":
        raise UsageError(
            "The project is checked in the simulator, which measures its memory. Leave out the "
            "backend. To run it on real processes, use torchrun."
        )
    return folder


def restart(course: Path, exercise_id: str) -> tuple[Path, Path | None]:
    """Start a milestone from the previous one's solution. Gives the folder, and its backup."""
    done, folder = list(MILESTONES).index(exercise_id), course / "exercises" / PROJECT
    if done and not (course / "solutions").is_dir():
        raise UsageError(
            f"{exercise_id} would start from a solution, and this copy of the course has none. Ask "
            f"your instructor. `mplearn reset {PROJECT}` restores the hand-out."
        )
    backup = replace_files(folder, files_after(done))
    for name in list(MILESTONES)[done:]:
        progress.append(course, name, "not_started")
    return folder, backup


def has_only(folder: Path, files: Mapping[str, bytes]) -> bool:
    """Whether writing those files there would lose nothing."""
    return all(p.is_file() and p.read_bytes() == files.get(p.name) for p in _contents(folder))


def replace_files(folder: Path, files: Mapping[str, bytes]) -> Path | None:
    backup = None
    if not has_only(folder, files):
        names = (folder.parent / "backups" / f"{folder.name}.{n}" for n in itertools.count(1))
        (backup := next(name for name in names if not name.exists())).mkdir(parents=True)
        for path in _contents(folder):  # the folder itself stays, since a terminal may be in it
            path.rename(backup / path.name)
    for name, content in files.items():
        write_atomically(folder / name, content)
    return backup


def _contents(folder: Path) -> list[Path]:
    """But for hidden ones, such as a learner's `.git`."""
    return [path for path in folder.glob("*") if not path.name.startswith((".", "__pycache__"))]
