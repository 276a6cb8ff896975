"""A class's folder, and the files in each student's."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from mplearn.errors import UsageError

RECORD = "grading.json"  # marks a folder of feedback, which is no student's
MOST_BYTES = 200_000_000  # of a notebook, and of the other files that are copied with it
OLD_COPIES = (".ipynb_checkpoints", "backups")

_LITTER = ("__MACOSX", "__pycache__", "node_modules")


def student_folders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        what = "a file" if folder.exists() else "not there"
        raise UsageError(f"{folder} is {what}. Name a folder with one subfolder for each student.")
    found = [
        path
        for path in folder.iterdir()
        if path.is_dir() and not _is_litter(path) and not os.path.exists(path / RECORD)
    ]
    if not found:
        raise UsageError(f"{folder} has no subfolders. Give each student's notebooks their own.")
    return sorted(found, key=lambda path: (path.name.casefold(), path.name))


def files_to_copy(folder: Path) -> tuple[list[Path], list[Path]]:
    """Those that fit in a scratch copy, the smallest first, and the rest."""
    sizes = {}
    for path in files_in(folder, []):
        with contextlib.suppress(OSError):
            sizes[path] = (folder / path).stat().st_size
    paths = sorted(sizes, key=sizes.__getitem__)
    fitting = sum(total <= MOST_BYTES for total in itertools.accumulate(sorted(sizes.values())))
    return paths[:fitting], paths[fitting:]


def files_in(folder: Path, warnings: list[str]) -> Iterator[Path]:
    """Plain files, at any depth. Links to folders are not followed."""

    def complain(error: OSError) -> None:
        warnings.append(f"The folder {Path(error.filename).name} cannot be opened.")

    for parent, folders, names in os.walk(folder, onerror=complain):
        folders[:] = sorted(
            name for name in folders if name in OLD_COPIES or not _is_litter(Path(parent, name))
        )
        for path in (Path(parent, name) for name in sorted(names)):
            if os.path.isfile(path) and not path.name.startswith("._"):  # macOS's attribute files
                yield path.relative_to(folder)


def _is_litter(folder: Path) -> bool:
    is_environment = os.path.exists(folder / "pyvenv.cfg")
    return folder.name.startswith(".") or folder.name in _LITTER or is_environment
