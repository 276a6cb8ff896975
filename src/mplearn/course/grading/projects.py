"""Find the copies of the project in a student's folder."""

import contextlib
import functools
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from mplearn.course.catalogue import MILESTONES, PROJECT
from mplearn.course.project.sources import SCRIPT, files_after, solution_folder

_GIVEN = ("arguments.py", "data.py", "model.py")


@dataclass(frozen=True)
class Project:
    path: Path  # of its folder, within the student's
    borrowed: list[str]  # its files that are those of the course's solution

    @property
    def exercises(self) -> list[str]:
        return list(MILESTONES)


def projects_in(folder: Path, files: Collection[Path]) -> list[Project]:
    """A folder with a train.py is one if it has the project's name, or most of the given files."""
    places = [
        path.parent
        for path in files
        if path.name == SCRIPT
        and (
            PROJECT in path.parent.name.lower()
            or sum(path.with_name(name) in files for name in _GIVEN) >= 2
        )
    ]
    places.sort(key=lambda place: (len(place.parts), len(place.name), place))
    return [Project(place, _borrowed(folder / place)) for place in places]


def _borrowed(folder: Path) -> list[str]:
    names = set()
    for name, content in _solution_files():
        with contextlib.suppress(OSError):
            if (folder / name).stat().st_size == len(content) and (
                folder / name
            ).read_bytes() == content:
                names.add(name)
    return sorted(names)


@functools.cache
def _solution_files() -> set[tuple[str, bytes]]:
    """As `mplearn reset` gives them, and as they are shipped."""
    derived = (files_after(number).items() for number in range(1, len(MILESTONES) + 1))
    shipped = ((path.name, path.read_bytes()) for path in solution_folder().glob("*.py"))
    return {file for file in set(shipped).union(*derived) if file[0] not in _GIVEN} - {
        *files_after(0).items()
    }
