"""What a rank gets from the script that starts it.

After "spawn" it imports the script anew, and gets pickled arguments. After "fork" it gets copies of
the globals that it uses. Queues and shared tensors stay shared in both.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.context
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from multiprocessing.reduction import ForkingPickler
from multiprocessing.resource_sharer import DupFd
from multiprocessing.synchronize import SemLock
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from mplearn.launch.script_runner import may_exit, run_main
from mplearn.launch.serialization import CopyingPickler, PickledCall
from mplearn.torch_internals.patching import patched

_FROM_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
# Queues and locks can be pickled only for a process that is being started. This stands in for one.
_STARTING: Any = SimpleNamespace(duplicate_for_child=lambda descriptor: descriptor, DupFd=DupFd)


class SpawnedAgain(BaseException):
    """Ends the import of a script that starts ranks outside `if __name__ == "__main__"`."""


class _Surroundings(NamedTuple):
    script: str | None  # to be imported
    spec: ModuleSpec | None  # if it was run with -m
    argv: list[str]
    path: list[str]
    folder: str
    variables: dict[str, str | None]  # those that the script has set or removed
    key: bytes  # with which a process may fetch the parent's pipes and shared tensors


class Inheritance:
    def __init__(self) -> None:
        self._at_first = set(os.environ)
        self._assigned: set[str] = set()
        self._defaults: dict[str, str] = {}

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        real_putenv, real_setdefault, real_lock = os.putenv, os.environ.setdefault, SemLock.__init__

        def putenv(name: Any, value: Any) -> None:
            self._assigned.add(os.fsdecode(name))
            real_putenv(name, value)

        def setdefault(name: str, value: str) -> str:
            self._defaults[name] = (
                value  # plain `python` has no RANK, so there this value would win
            )
            return real_setdefault(name, value)

        def lock(*args: Any, ctx: Any) -> None:
            # One that is made for "fork" has no name, by which a rank could open it.
            real_lock(*args, ctx=multiprocessing.get_context("spawn"))

        with (
            patched(os, "putenv", putenv),
            patched(os.environ, "setdefault", setdefault),
            patched(SemLock, "__init__", lock),
        ):
            yield

    def pickled(self, program: Callable[[], Any], is_forked: bool) -> bytes:
        """The data of a `PickledCall` that runs `program` in the script's present surroundings."""
        main, changed = (
            sys.modules["__main__"],
            self._assigned | (self._at_first - os.environ.keys()),
        )
        surroundings = _Surroundings(
            None if is_forked else main.__file__,
            main.__spec__,
            sys.argv,
            sys.path,
            os.getcwd(),
            {name: self._defaults.get(name) for name in _FROM_TORCHRUN}
            | {name: os.environ.get(name) for name in changed},
            bytes(multiprocessing.current_process().authkey),
        )
        multiprocessing.context.set_spawning_popen(_STARTING)
        try:
            data = _AsIfForked.dumps(program) if is_forked else bytes(ForkingPickler.dumps(program))
        finally:
            multiprocessing.context.set_spawning_popen(None)
        return PickledCall(_be_started, (surroundings, data)).data


class _AsIfForked(CopyingPickler):
    @classmethod
    def dumps(cls, program: Callable[[], Any]) -> bytes:
        pickler = cls()
        pickler.dump(program)
        return pickler.buffer.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        # multiprocessing's own reducers would also move every other tensor to shared memory.
        share = ForkingPickler._extra_reducers.get(type(obj))  # type: ignore[attr-defined]
        memory = obj._untyped_storage if isinstance(obj, torch.TypedStorage) else obj
        is_private = (
            isinstance(memory, torch.Tensor | torch.UntypedStorage) and not memory.is_shared()
        )
        if share and not is_private and not isinstance(obj, MethodType):
            return share(obj)
        return super().reducer_override(obj)


def _be_started(parent: _Surroundings, program: bytes) -> None:
    process: Any = multiprocessing.current_process()
    process.authkey, sys.argv, sys.path[:] = parent.key, parent.argv, parent.path
    os.chdir(parent.folder)
    for name, value in parent.variables.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    if parent.script:
        process._inheriting = True  # as multiprocessing marks it
        with contextlib.suppress(SpawnedAgain):
            run_main(parent.script, "__mp_main__", parent.spec)
        del process._inheriting
    with may_exit():
        pickle.loads(program)()
