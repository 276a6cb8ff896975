"""Changes to files that a kill cannot leave half made: write aside, sync, and rename."""

import contextlib
import errno
import hashlib
import os
import re
import secrets
import shutil
from pathlib import Path
from typing import NamedTuple

from mplearn.errors import UsageError

_UNFINISHED = re.compile(r"\.mplearn-unfinished-[0-9a-f]{16}")


class Seal(NamedTuple):
    """What a file held when it was written."""

    size: int
    sha256: str


def seal_of(path: Path) -> Seal:
    with path.open("rb") as file:
        return Seal(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # not every file system can
            raise
    finally:
        os.close(descriptor)


def aside_in(folder: Path) -> Path:
    """A new name, which readers pass over and `sweep` removes."""
    return folder / f".mplearn-unfinished-{secrets.token_hex(8)}"


def is_unfinished(path: Path) -> bool:
    return bool(_UNFINISHED.fullmatch(path.name)) and not path.is_symlink() and path.is_dir()


def check_empty(folder: Path) -> None:
    try:
        if folder.exists() and not (folder.is_dir() and all(map(is_unfinished, folder.iterdir()))):
            raise UsageError(f"{folder} already exists. Name a new folder, or an empty one.")
    except OSError as error:
        raise UsageError(f"Cannot write to {folder} ({cause_of(error)}). Name another.") from None


def discard(path: Path) -> None:
    """Rename first, so that no half-deleted folder ever has a checkpoint's name."""
    with contextlib.suppress(OSError):  # it only takes up room, and the next sweep tries again
        shutil.rmtree(path.rename(aside_in(path.parent)))


def sweep(folder: Path) -> None:
    for path in list(filter(is_unfinished, folder.iterdir())):
        discard(path)


def cause_of(error: BaseException) -> str:
    """In the system's words if it has any: torch.save buries a full disk under an error of its own."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.strerror:
            return cause.strerror
        cause = cause.__context__
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
