"""A run's folder of checkpoints: find the newest, add one, and keep other runs out."""

import contextlib
import fcntl
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from mplearn.errors import UsageError
from mplearn.training.checkpoints.disk import aside_in, cause_of, discard, sweep, sync
from mplearn.training.checkpoints.index import read_index
from mplearn.training.checkpoints.manifest import (
    MANIFEST,
    Checkpoint,
    TooNew,
    Unusable,
    read_manifest,
    verify,
)

KEPT = 2
_LOCK = ".mplearn-lock"
_NAME = re.compile(r"step-([0-9]+)")
_FOREIGN = (".metadata", ".distcp", ".pt", ".pth", ".ckpt", ".safetensors")  # how names end


def latest(folder: Path) -> Checkpoint | None:
    """The newest checkpoint in `folder`, or the one that `folder` is, with every file verified.

    None if there is none yet. A newest one that cannot be used is an error, never passed over.
    """
    folder = Path(folder)
    try:
        paths = [folder] if _is_one(folder) else _checkpoints_in(folder)
        if not paths:
            _refuse_foreign(folder)
            return None
        return _verified(paths[-1])
    except OSError as error:
        raise UsageError(
            f"Cannot read the folder {folder} ({cause_of(error)}). Name a folder of checkpoints."
        ) from None
    except TooNew as problem:
        raise UsageError(f"{problem}. Upgrade mplearn.") from None
    except Unusable as problem:
        raise UsageError(f"{problem}. {_way_out(paths)}") from None


@contextlib.contextmanager
def claim(folder: Path, resume: bool) -> Iterator[None]:
    """Be the only run that writes to `folder`. One process holds this for as long as the run lasts."""
    folder = Path(folder)
    with contextlib.ExitStack() as held:
        try:
            if _is_one(folder):
                raise UsageError(
                    f"{folder} is one checkpoint, and a run needs a folder of them. Name the folder "
                    "that holds it, or copy it into a new one."
                )
            if not _checkpoints_in(folder):
                _refuse_foreign(folder)
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            held.callback(os.close, descriptor)
            _lock(descriptor, folder)
            if not resume and (paths := _checkpoints_in(folder)):
                raise UsageError(
                    f"{folder} already holds {paths[-1].name}. Add --resume to go on from it, or "
                    "choose another --checkpoint-dir."
                )
            aside_in(folder).mkdir()  # to find out now, and not after hours of training
            sweep(folder)
        except OSError as error:
            raise UsageError(
                f"Cannot write checkpoints to {folder} ({cause_of(error)}). Choose another "
                "--checkpoint-dir."
            ) from None
        yield


def begin(folder: Path, step: int) -> Path:
    """An empty folder in which to write the checkpoint of `step`."""
    if (paths := _checkpoints_in(folder)) and _step_of(paths[-1]) >= step:
        raise UsageError(
            f"Step {step} cannot be saved, since {paths[-1]} is there already. Move that away, or "
            "choose another --checkpoint-dir."
        )
    folder.mkdir(parents=True, exist_ok=True)
    sweep(folder)
    (aside := aside_in(folder)).mkdir()
    return aside


def publish(aside: Path, step: int) -> None:
    """The rename is the one moment at which a checkpoint comes to exist. Only then do old ones go."""
    folder = aside.parent
    sync(aside)
    aside.rename(folder / f"step-{step:08}")
    sync(folder)
    for path in list(filter(_is_only_ours, _checkpoints_in(folder)[:-KEPT])):
        discard(path)


def _is_one(path: Path) -> bool:
    return (path / MANIFEST).is_file() and not _checkpoints_in(path)


def _checkpoints_in(folder: Path) -> list[Path]:
    """All that has a checkpoint's name, oldest first."""
    return sorted((path for path in _entries(folder) if _NAME.fullmatch(path.name)), key=_step_of)


def _entries(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.exists() else []


def _step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _verified(path: Path) -> Checkpoint:
    checkpoint = read_manifest(path.absolute())  # the ranks may have another working directory
    for contents in (False, True):
        for name in checkpoint.files:
            verify(checkpoint, name, contents=contents)
    read_index(checkpoint)
    return checkpoint


def _way_out(paths: list[Path]) -> str:
    for newer, path in enumerate(reversed(paths[:-1]), 1):
        with contextlib.suppress(Unusable, OSError):
            step, names = _verified(path).step, " and ".join(p.name for p in paths[-newer:])
            return f"Step {step} is whole: to use that, move {names} out of {path.parent}."
    return "Restore it from a copy, or start again in another folder."


def _refuse_foreign(folder: Path) -> None:
    """Whoever names a folder with another program's checkpoint does not mean to start afresh."""
    for path in _entries(folder):
        is_torchs = os.path.exists(path / ".metadata") and not os.path.exists(path / MANIFEST)
        if path.name.endswith(_FOREIGN) or (is_torchs and not path.name.startswith(".")):
            raise UsageError(
                f"{path} looks like a checkpoint, but has no {MANIFEST}: it is damaged, or "
                "`mplearn train` did not write it. Name another folder."
            )


def _is_only_ours(path: Path) -> bool:
    """Not a link, not another program's, and with nothing that its owner has put in since."""
    try:
        ours = {MANIFEST, *read_manifest(path).files}
        return not path.is_symlink() and {file.name for file in path.iterdir()} <= ours
    except (Unusable, OSError):
        return False


def _lock(descriptor: int, folder: Path) -> None:
    """The system lets go when the process ends, however it ends. The empty file means nothing."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UsageError(
            f"Another run is writing to {folder}. Wait for it or stop it, or choose another "
            "--checkpoint-dir."
        ) from None
    except OSError as error:  # some cluster file systems are mounted without locks
        warnings.warn(
            f"{folder} cannot be locked ({cause_of(error)}). See that no other run writes to it.",
            stacklevel=1,
        )
