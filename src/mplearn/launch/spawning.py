"""For a script that starts its own ranks, with `mp.spawn` or `mp.Process`.

The script's process becomes their parent. Its owner starts them, so that they are supervised like
any other ranks. What they inherit is in `inheritance.py`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from multiprocessing.connection import Pipe
from multiprocessing.process import BaseProcess
from typing import Any

import torch.distributed as dist
import torch.multiprocessing

from mplearn.launch.inheritance import Inheritance, SpawnedAgain
from mplearn.launch.messages import Spawn
from mplearn.launch.owner import Owner
from mplearn.launch.survey import Survey
from mplearn.simulator.options import RunOptions
from mplearn.torch_internals.patching import patched
from mplearn.tracing import Hazard
from mplearn.tracing.locations import nearest_line

_torchs: Any = importlib.import_module("torch.multiprocessing.spawn")


class _World:
    """Processes that are started together, once they are all there or one is waited for."""

    def __init__(self, owner: Owner, size: int) -> None:
        self.size, self.programs, self.pids = size, list[bytes](), list[int]()
        self.ended, self._running = Pipe(
            duplex=False
        )  # it can be read once the other end is closed
        self._owner = owner

    def start(self) -> None:
        if not self.pids:
            self._owner.spawned.append(self._running)
            self.pids = self._owner.ask(Spawn(self.programs))


class _Popen:
    """What a `Process` keeps of its child. A rank that fails ends the run, so its status is 0."""

    def __init__(self, world: _World, program: bytes) -> None:
        self._world, self._index, self.sentinel = world, len(world.programs), world.ended.fileno()
        world.programs.append(program)
        if len(world.programs) == world.size:
            world.start()

    @property
    def pid(self) -> int | None:
        return self._world.pids[self._index] if self._world.pids else None

    def poll(self) -> int | None:
        return 0 if self._world.ended.poll() else None

    def wait(self, timeout: float | None = None) -> int | None:
        self._world.start()
        return 0 if self._world.ended.poll(timeout) else None

    def close(self) -> None:
        """The owner ends the ranks."""

    terminate = kill = close


class Parent:
    def __init__(self, owner: Owner, options: RunOptions, report: Callable[[Hazard], None]) -> None:
        self.world: _World | None = None  # the latest
        self._owner, self._options, self._report = owner, options, report
        self._process, self._rank = os.getpid(), int(os.environ["RANK"])
        self._inheritance, self._size = Inheritance(), options.cluster.ranks_per_node

    @contextlib.contextmanager
    def starting_ranks(self) -> Iterator[None]:
        real_start, real_start_all = BaseProcess.start, _torchs.start_processes

        def start(process: Any) -> None:
            if target := self._rank_program(process):
                popen = self._join_world(process, target)
                process._Popen = lambda _: popen
            real_start(process)

        @functools.wraps(real_start_all)
        def start_all(fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **options: Any) -> Any:
            with patched(self, "_size", nprocs):
                return real_start_all(fn, args, nprocs, *rest, **options)

        with (
            patched(BaseProcess, "start", start),
            patched(_torchs, "start_processes", start_all),
            patched(torch.multiprocessing, "start_processes", start_all),
            self._inheritance.followed(),
        ):
            yield

    def _rank_program(self, process: Any) -> Callable[[], Any] | None:
        """What the process would run, if it is a rank and not a rank's helper."""
        target, args = process._target, process._args
        if dist.is_initialized() or os.getpid() != self._process:
            return None
        if target is _torchs._wrap:
            program = functools.partial(args[0], args[1], *args[2])
        else:
            program = functools.partial(target, *args, **process._kwargs) if target else process.run
            if not Survey.of_objects([target or program], self._options.folders).starts_a_group:
                return None
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            self._report(_no_main_guard(self._rank))
            raise SpawnedAgain
        return None if self._options.spawned else program

    def _join_world(self, process: Any, program: Callable[[], Any]) -> _Popen:
        if self.world is None or self.world.pids:
            self.world = _World(self._owner, self._size)
        method = process._start_method or multiprocessing.get_start_method()
        return _Popen(self.world, self._inheritance.pickled(program, is_forked=method == "fork"))


def _no_main_guard(rank: int) -> Hazard:
    return Hazard(
        "no_main_guard",
        (rank,),
        nearest_line(),
        "Each spawned process imports the script anew, and so reaches this spawn again.",
        "gloo and NCCL, where Python raises",
        'Put the code that starts the ranks under `if __name__ == "__main__":`.',
    )
