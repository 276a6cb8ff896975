"""Keep a run without values from harming the user's files.

Its checkpoints would hold nothing, so they must never take the place of real ones. A binary file,
and a text file from before the run, is written to a scratch folder instead, and is read from there.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import hashlib
import io
import os
import shutil
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mplearn.performance.usage import Shortcuts
from mplearn.torch_internals.patching import all_patched, once_imported

_LARGE_FILE = 10**8
_stat, _replace, _remove = os.stat, os.replace, os.remove


class _SparedFiles:
    """Each method takes the rank's shortcuts, the real function, then the call's own arguments."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._start = _stat(os.path.join(folder, "start")).st_mtime_ns

    def open(
        self, taken: Shortcuts, real: Any, file: Any, mode: str = "r", *args: Any, **kw: Any
    ) -> Any:
        if _is_path(file) and not kw.get("opener"):
            if {*mode} & {*"wax+"} and ("b" in mode or self._is_the_users(file)):
                file = self._for_writing(taken, file, keeps="r" in mode)
            else:
                file = self._for_reading(file)
        return real(file, mode, *args, **kw)

    def stat(self, taken: Shortcuts, real: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return real(self._for_reading(path) if _is_path(path) else path, *args, **kwargs)

    def save(self, taken: Shortcuts, real: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        return real(obj, self._for_writing(taken, f) if _is_path(f) else f, *args, **kwargs)

    def move(self, taken: Shortcuts, real: Any, src: Any, dst: Any, *args: Any, **kw: Any) -> Any:
        if _status(self._copy_of(src)):
            return _replace(self._copy_of(src), self._for_writing(taken, dst))
        if os.path.isdir(src) or self._is_the_users(src) or self._is_the_users(dst):
            return _spare(taken, dst)
        return real(src, dst, *args, **kw)

    def copy(self, taken: Shortcuts, real: Any, src: Any, dst: Any, **kwargs: Any) -> Any:
        dst = os.path.join(dst, os.path.basename(src)) if os.path.isdir(dst) else dst
        shutil.copyfile(src, dst)  # which calls `open`
        return dst

    def link(self, taken: Shortcuts, real: Any, src: Any, dst: Any, *args: Any, **kw: Any) -> None:
        _spare(taken, dst)

    def remove(self, taken: Shortcuts, real: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if _status(self._copy_of(path)):
            return _remove(self._copy_of(path))
        return _spare(taken, path) if self._is_the_users(path) else real(path, *args, **kwargs)

    def rmtree(self, taken: Shortcuts, real: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        is_temporary = sys._getframe(2).f_globals["__name__"] == "tempfile"
        return real(path, *args, **kwargs) if is_temporary else _spare(taken, path)

    def _copy_of(self, path: Any) -> str:
        name = hashlib.sha256(os.fsencode(os.path.abspath(path))).hexdigest()
        return os.path.join(self._folder, name)

    def _for_reading(self, path: Any) -> Any:
        return copy if _status(copy := self._copy_of(path)) else path

    def _for_writing(self, taken: Shortcuts, path: Any, keeps: bool = False) -> str:
        if os.fsdecode(path).startswith("/dev/") and not os.fsdecode(path).startswith("/dev/shm"):
            return path
        _spare(taken, path)
        if keeps and not _status(self._copy_of(path)):
            return os.devnull  # it is opened to be changed in place, as `np.memmap` does
        return self._copy_of(path)

    def _is_the_users(self, path: Any) -> bool:
        status = _status(path)
        return status is not None and not self._start < status.st_mtime_ns <= time.time_ns()


def _is_path(file: Any) -> bool:
    return isinstance(file, str | bytes | os.PathLike)


def _status(path: Any) -> os.stat_result | None:
    try:
        return _stat(path)
    except (OSError, ValueError):
        return None


def _spare(taken: Shortcuts, path: Any) -> None:
    taken.files[os.fsdecode(path)] = None


def _skip_safetensors(
    taken: Shortcuts, real: Any, tensors: Any, filename: Any, *_: Any, **k: Any
) -> None:
    _spare(taken, filename)


def _skip_dcp(
    taken: Shortcuts, real: Any, state_dict: Any, storage_writer: Any, *_: Any, **k: Any
) -> None:
    _spare(taken, getattr(storage_writer, "path", "a distributed checkpoint"))


@contextlib.contextmanager
def spared_files(without_values: Callable[[], Shortcuts | None], folder: str) -> Iterator[None]:
    scratch, real_load = _SparedFiles(folder), torch.load

    def replaced(*entries: tuple[Any, str, Any]) -> contextlib.AbstractContextManager[None]:
        def either(real: Any, instead: Any) -> Any:
            @functools.wraps(real)
            def call(*args: Any, **kwargs: Any) -> Any:
                taken = without_values()
                return instead(taken, real, *args, **kwargs) if taken else real(*args, **kwargs)

            return call

        return all_patched([(o, name, either(getattr(o, name), how)) for o, name, how in entries])

    @functools.wraps(real_load)
    def load(f: Any, *args: Any, **kwargs: Any) -> Any:
        """A large checkpoint is mapped, so that only the parts that are used take memory."""
        f = scratch._for_reading(f) if _is_path(f) else f
        if _is_path(f) and os.path.getsize(f) > _LARGE_FILE and zipfile.is_zipfile(f):
            kwargs["mmap"] = True
        return real_load(f, *args, **kwargs)

    with (
        replaced(
            *((module, "open", scratch.open) for module in (builtins, io)),
            *((os, name, scratch.move) for name in ("rename", "replace")),
            *((os, name, scratch.remove) for name in ("remove", "unlink")),
            *((os, name, scratch.link) for name in ("symlink", "link")),
            *((shutil, name, scratch.copy) for name in ("copy", "copy2")),
            (os, "stat", scratch.stat),
            (shutil, "move", scratch.move),
            (shutil, "rmtree", scratch.rmtree),
            (torch, "save", scratch.save),
        ),
        all_patched([(torch, "load", load)]),
        once_imported("safetensors.torch", lambda m: replaced((m, "save_file", _skip_safetensors))),
        once_imported(
            "torch.distributed.checkpoint.state_dict_saver",
            lambda module: replaced((module, "_save_state_dict", _skip_dcp)),
        ),
    ):
        yield
