"""See a rank use its files, at the functions of Python, torch and safetensors that all uses pass.

An audit hook would see more, but Python also calls it for each look at a frame, and it stays for good.
"""

from __future__ import annotations

import builtins
import contextlib
import fcntl
import functools
import io
import os
import shutil
import stat
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from mplearn.tracing.events import Event
from mplearn.tracing.locations import is_installed
from mplearn.tracing.watches import CurrentWitness, Monitor, Watch, Witness
from mplearn.watching.files.callers import FileCaller
from mplearn.watching.files.races import FileMonitor
from mplearn.watching.files.rank_files import files_of
from mplearn.watching.files.side_channels import SIDE_CHANNELS
from mplearn.watching.files.sightings import Action, CallWaited, FileAccess, Locked, Observed
from mplearn.watching.taps import Tap, tapped, tapping, when_imported

_NOT_FILES = ("/dev/", "/proc/", "/sys/")
_real_stat = os.stat


class FileWatch(Watch):
    def __init__(self, in_processes: bool) -> None:
        self._in_processes = in_processes

    def hooks(self, current: CurrentWitness) -> Iterator[AbstractContextManager[Any]]:
        yield tapping(current)
        yield tapped([*_TAPS, *SIDE_CHANNELS])
        for module in ("safetensors", "safetensors.torch", "safetensors.numpy"):
            yield when_imported(module, {"safe_open": _safe_open, "serialize_file": _save})

    def started(self, rank: Witness, event: Event, inputs: list[torch.Tensor]) -> None:
        files = files_of(rank)
        files.writing = None
        files.listed.clear()

    def waited(self, rank: Witness, event: Event) -> None:
        rank.tell(CallWaited(rank.number, event.index))

    def returned(self, rank: Witness) -> None:
        for file in list(files_of(rank).open):  # Python would write the rest as it exits
            with contextlib.suppress(OSError, ValueError):
                file.flush()

    def monitor(self, world_size: int) -> Monitor:
        # The owner reads up to 1,000 messages of one process before it turns to the next.
        return FileMonitor(world_size, 1000 * min(world_size, 8) if self._in_processes else 0)


def _path(name: Any, options: dict[str, Any] | None = None) -> str | None:
    """None for what is no file of the program's, or is named relative to a descriptor."""
    if not isinstance(name, str | bytes | os.PathLike):
        return None
    if options and any(key.endswith("dir_fd") and fd is not None for key, fd in options.items()):
        return None
    try:
        path = os.path.abspath(os.fsdecode(name))
    except OSError:  # the working directory is gone
        return None
    is_device = path.startswith(_NOT_FILES) and not path.startswith("/dev/shm/")
    return None if is_device or is_installed(path) or "__pycache__" in path else path


def _kind_of(path: str) -> int:
    try:
        return stat.S_IFMT(_real_stat(path).st_mode)
    except (OSError, ValueError):
        return 0


def _tell(
    rank: Witness, action: Action, path: str, caller: FileCaller | None = None, **facts: Any
) -> FileAccess:
    """Before the access is made, so that no other rank can see its effect first."""
    caller, files, kind = caller or FileCaller(sys._getframe(2)), files_of(rank), _kind_of(path)
    reads = action in ("read", "collect")
    usual: dict[str, Any] = {
        "location": caller.location,
        "exists": bool(kind),
        "is_folder": kind == stat.S_IFDIR,
        "is_chosen": caller.names(path),
        "may_fail": caller.catches if reads else caller.tolerates,
        "has_looked": path in files.looked_for or caller.is_tested,
    }
    access = FileAccess(rank.number, action, path, node=rank.node, **usual | facts)
    rank.tell(access)
    if not reads:
        files.writing = path
    return access


def _read(rank: Witness, path: str) -> Iterator[None]:
    caller = FileCaller(sys._getframe(2))
    if caller.polls:
        yield
        rank.tell(Observed(rank.number, path))
        return
    if os.path.dirname(path) in files_of(rank).listed:
        _tell(rank, "collect", path, caller)
    _tell(rank, "read", path, caller)
    yield


# Each tap takes the rank and the call's arguments. The call is made at its `yield`.


def _open(rank: Witness, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
    if not (path := _path(file)) or options.get("opener"):
        yield
    elif "x" in mode:
        yield from _take_lock(rank, path)
    elif "w" in mode or "a" in mode:
        access = _tell(rank, "write" if "w" in mode else "append", path)
        _follow_writes(rank, (yield), access)
    elif "+" in mode:  # ranks may share a file, and each change its own part
        files_of(rank).open[(yield)] = path
    else:
        yield from _read(rank, path)


def _follow_writes(rank: Witness, file: Any, access: FileAccess) -> None:
    """A write lasts for as long as data reaches the file: until the last `flush`, or `close`."""
    buffered = getattr(file, "buffer", file)
    if type(raw := getattr(buffered, "raw", buffered)) is io.FileIO:
        files_of(rank).open[file] = access.path
        more = functools.partial(_write_more, weakref.ref(rank), access)
        vars(raw)["write"] = Tap(functools.partial(_write, weakref.ref(raw), raw.fileno()), more)


def _write(raw: weakref.ref[io.FileIO], descriptor: int, data: Any) -> int | None:
    """A strong reference would keep the file open. The garbage collector clears a weak one early."""
    file = raw()
    return os.write(descriptor, data) if file is None else io.FileIO.write(file, data)


def _write_more(opener: weakref.ref[Witness], first: FileAccess, rank: Witness, data: Any) -> Any:
    files = files_of(rank)
    if rank is opener() and files.writing != first.path:
        files.writing = first.path
        rank.tell(replace(first, exists=True, is_continued=True, when=time.monotonic_ns()))
    yield


def _open_descriptor(rank: Witness, path: Any, flags: int, *args: Any, **options: Any) -> Any:
    name = _path(path, options) if flags & os.O_CREAT else None
    if name and flags & os.O_EXCL and not FileCaller(sys._getframe()).is_in("tempfile"):
        yield from _take_lock(rank, name)
        return
    if name:
        _tell(rank, "touch", name)
    yield


def _take_lock(rank: Witness, path: str) -> Any:
    """Only one rank can create a file that must not exist yet."""
    _tell(rank, "touch", path)
    yield
    rank.tell(Locked(rank.number, None))


def _lock(rank: Witness, file: Any, operation: int, *args: Any) -> Any:
    yield
    if operation != fcntl.LOCK_UN:
        descriptor = file if isinstance(file, int) else file.fileno()
        opened = files_of(rank).open.items()
        paths = [path for each, path in opened if not each.closed and each.fileno() == descriptor]
        rank.tell(Locked(rank.number, next(iter(paths), None)))


def _mkdir(rank: Witness, path: Any, *args: Any, **options: Any) -> Any:
    caller = FileCaller(sys._getframe())
    if name := _path(path, options):
        _tell(rank, "makedirs" if caller.makes_parents else "mkdir", name, caller)
    yield
    if caller.polls:
        rank.tell(Locked(rank.number, None))


def _delete(rank: Witness, path: Any, *args: Any, **options: Any) -> Any:
    caller = FileCaller(sys._getframe())
    if (name := _path(path, options)) and not caller.is_in("tempfile"):
        ignores = options.get("ignore_errors") or any(args) or options.get("onerror")
        _tell(rank, "delete", name, caller, may_fail=bool(ignores) or caller.tolerates)
    yield


def _rename(rank: Witness, src: Any, dst: Any, **options: Any) -> Any:
    if (old := _path(src, options)) and (new := _path(dst, options)):
        _tell(rank, "move", old)
        _tell(rank, "replace", new)
        files_of(rank).look_for(new)
    yield


def _stat(rank: Witness, path: Any, *args: Any, **options: Any) -> Any:
    if not (name := _path(path, options)):
        yield
        return
    caller = FileCaller(sys._getframe())
    if caller.asks_if_it_exists:
        files_of(rank).look_for(name)
    if (intent := caller.intent) and not (intent[0] == "read" and caller.polls):
        line: Any = caller.location._replace(line=intent[1])
        _tell(rank, intent[0], name, caller, location=line, is_intent=True)  # type: ignore[arg-type]
    try:
        found = yield
    finally:
        if caller.polls:  # for the path to come, or to go
            rank.tell(Observed(rank.number, name))
    if stat.S_ISDIR(getattr(found, "st_mode", 0)):
        rank.tell(FileAccess(rank.number, "find", name, caller.location, rank.node, exists=True))


def _poll(rank: Witness, path: Any, *args: Any, **options: Any) -> Any:
    yield
    if (name := _path(path, options)) and FileCaller(sys._getframe()).polls:
        rank.tell(Observed(rank.number, name))


def _link(rank: Witness, src: Any, dst: Any, *args: Any, **options: Any) -> Any:
    if name := _path(dst, options):
        _tell(rank, "touch", name)
    yield


def _list(rank: Witness, path: Any = ".") -> Any:
    yield
    if name := _path(path):
        caller = FileCaller(sys._getframe())
        if caller.polls:
            rank.tell(Observed(rank.number, name))
        elif not caller.packages:
            files_of(rank).listed.add(name)


def _save(rank: Witness, data: Any = None, f: Any = None, *args: Any, **options: Any) -> Any:
    if path := _path(f or options.get("filename")):
        _tell(rank, "write", path)
    yield


def _safe_open(rank: Witness, filename: Any, *args: Any, **options: Any) -> Any:
    if path := _path(filename):
        yield from _read(rank, path)
    else:
        yield


_TAPS: list[tuple[Any, str, Any]] = [
    (builtins, "open", _open),
    (io, "open", _open),
    (os, "open", _open_descriptor),
    (os, "mkdir", _mkdir),
    *((os, name, _delete) for name in ("remove", "unlink", "rmdir")),
    (shutil, "rmtree", _delete),
    *((os, name, _rename) for name in ("rename", "replace")),
    *((os, name, _stat) for name in ("stat", "access")),
    (os, "lstat", _poll),
    *((os, name, _link) for name in ("link", "symlink")),
    *((os, name, _list) for name in ("listdir", "scandir")),
    *((fcntl, name, _lock) for name in ("flock", "lockf")),
    (torch, "save", _save),
]
