"""`torch.multiprocessing.spawn` for a script that starts its own ranks.

The script's process becomes their parent. Its owner starts them, so that they are supervised like
any other ranks. As under the real function, each imports the script anew and gets pickled arguments.
"""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import multiprocessing.context
import multiprocessing.resource_sharer
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import torch.distributed as dist
import torch.multiprocessing

from mplearn.launch.messages import Spawn
from mplearn.launch.owner import Owner
from mplearn.launch.script_runner import may_exit, run_main
from mplearn.launch.serialization import PickledCall
from mplearn.simulator.options import RunOptions
from mplearn.torch_internals.patching import patched
from mplearn.tracing import Hazard
from mplearn.tracing.locations import nearest_line

_FROM_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
# Queues and locks can be pickled only for a process that is being started. This stands in for one.
_STARTING = SimpleNamespace(
    duplicate_for_child=lambda descriptor: descriptor, DupFd=multiprocessing.resource_sharer.DupFd
)


class _Parent(NamedTuple):
    """What a spawned process inherits."""

    script: str | None  # None if the function comes with copies of its globals, as after a fork
    package: str | None
    argv: list[str]
    path: list[str]
    folder: str
    variables: dict[str, str | None]  # those that the script has set or removed
    key: bytes  # with which a process may fetch the parent's pipes and shared tensors


class _SpawnedAgain(BaseException):
    """Ends the import of a script that calls `spawn` outside `if __name__ == "__main__"`."""


class SpawnContext:
    """What `spawn(join=False)` returns. A rank that fails ends the whole run."""

    def __init__(self, owner: Owner) -> None:
        self._owner, self._has_ended = owner, False

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        self._has_ended = self._has_ended or self._owner.joined.acquire(timeout=timeout)
        return self._has_ended


@contextlib.contextmanager
def spawned_by(
    owner: Owner, options: RunOptions, report: Callable[[Hazard], None]
) -> Iterator[None]:
    module = importlib.import_module("torch.multiprocessing.spawn")
    real, rank = module.start_processes, int(os.environ["RANK"])
    assigned: set[str] = set()
    contexts: list[SpawnContext] = []

    def start_processes(
        fn: Callable[..., Any],
        args: tuple[Any, ...] = (),
        nprocs: int = 1,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
    ) -> Any:
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            report(_no_main_guard(rank))
            raise _SpawnedAgain
        if dist.is_initialized() or options.spawned:  # a rank's own helpers
            return real(fn, args, nprocs, join, daemon, start_method)
        parent = describe_parent(is_forked=start_method == "fork")
        calls = [_pickled(fn, (index, *args), parent) for index in range(nprocs)]
        for earlier in contexts:  # the owner runs one set of ranks at a time
            earlier.join()
        owner.tell(Spawn([PickledCall(_be_spawned, (parent, call)).data for call in calls]))
        contexts.append(SpawnContext(owner))
        if not join:
            return contexts[-1]
        contexts[-1].join()
        return None

    def putenv(name: Any, value: Any) -> None:
        assigned.add(os.fsdecode(name))
        real_putenv(name, value)

    def setdefault(name: str, value: str) -> str:
        # Under plain `python` torchrun's variables are not there, so the script's value would win.
        defaults[name] = value
        return real_setdefault(name, value)

    def describe_parent(is_forked: bool) -> _Parent:
        main = sys.modules["__main__"]
        variables = {name: defaults.get(name) for name in _FROM_TORCHRUN}
        variables |= {name: os.environ.get(name) for name in assigned | (first - os.environ.keys())}
        key = bytes(multiprocessing.current_process().authkey)
        script = None if is_forked else main.__file__
        return _Parent(script, main.__package__, sys.argv, sys.path, os.getcwd(), variables, key)

    defaults: dict[str, str] = {}
    first, real_putenv, real_setdefault = set(os.environ), os.putenv, os.environ.setdefault
    with (
        patched(module, "start_processes", start_processes),
        patched(torch.multiprocessing, "start_processes", start_processes),
        patched(os, "putenv", putenv),
        patched(os.environ, "setdefault", setdefault),
    ):
        yield


def _pickled(fn: Callable[..., Any], args: tuple[Any, ...], parent: _Parent) -> list[bytes]:
    multiprocessing.context.set_spawning_popen(_STARTING)  # type: ignore[arg-type]
    try:
        dumps = ForkingPickler.dumps if parent.script else cloudpickle.dumps
        return [bytes(dumps(fn)), bytes(dumps(args))]
    finally:
        multiprocessing.context.set_spawning_popen(None)


def _be_spawned(parent: _Parent, call: list[bytes]) -> None:
    process: Any = multiprocessing.current_process()
    process.authkey, sys.argv, sys.path[:] = parent.key, parent.argv, parent.path
    os.chdir(parent.folder)
    for name, value in parent.variables.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    if parent.script:
        process._inheriting = True  # as multiprocessing marks it
        with contextlib.suppress(_SpawnedAgain):
            run_main(parent.script, "__mp_main__", parent.package)
        del process._inheriting
    fn, args = map(pickle.loads, call)
    with may_exit():
        fn(*args)


def _no_main_guard(rank: int) -> Hazard:
    return Hazard(
        "no_main_guard",
        (rank,),
        nearest_line(),
        "Each spawned process imports the script anew, and so reaches this spawn again.",
        "gloo and NCCL, where Python raises",
        'Put the code that starts the ranks under `if __name__ == "__main__":`.',
    )
