"""What one rank does in a process of its own. It reports each call to its owner before making it."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import gc
import io
import itertools
import multiprocessing.util
import os
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, NoReturn

import numpy.random
import torch
import torch.distributed as dist

from mplearn.launch import messages, serialization
from mplearn.launch.backends import START_UP_SECONDS, allow_shared_gpus, start_group, warm_up_gpu
from mplearn.launch.messages import Posted, Returned
from mplearn.launch.over_gloo import GlooTransport
from mplearn.launch.owner import Owner
from mplearn.launch.spawning import Parent
from mplearn.simulator.hooks import communicating, rank_hooks
from mplearn.simulator.isolation import SIMULATION_VARIABLES
from mplearn.simulator.network import Leftovers
from mplearn.simulator.options import RunOptions
from mplearn.simulator.process_calls import RankDebugger
from mplearn.simulator.rank import SimulatedRank
from mplearn.torch_internals.groups import SimulatedGroup, meeting_in
from mplearn.torch_internals.operators import Request, intercept
from mplearn.torch_internals.patching import patched
from mplearn.torch_internals.timeouts import default_timeout
from mplearn.tracing.failures import Failure
from mplearn.tracing.hazards import HazardLog
from mplearn.tracing.recorder import Recorder


@dataclass(frozen=True)
class RankTask:
    """Ends by sending its owner `Returned` or a `Failure`."""

    pickled: bytes
    rank: int
    options: RunOptions
    folder: str  # private, for the files through which the ranks find each other
    default_dtype: torch.dtype

    def __call__(self, channel: Connection) -> None:
        owner = Owner(channel)
        with contextlib.ExitStack() as hooks:  # exit handlers need them too
            try:
                owner.tell(_RankProcess(self, owner).run(hooks))
            except BaseException as error:
                owner.tell(Failure.of(self.rank, error))
            # Leaving now would break the other ranks' connections, and bury the cause in their errors.
            owner.may_finish.wait()
            _finish_as_python_would()
            if dist.is_initialized():
                dist.destroy_process_group()


class _RankProcess:
    def __init__(self, task: RankTask, owner: Owner) -> None:
        options = task.options
        self._task, self._options, self._owner = task, options, owner
        self._process, self._worlds = os.getpid(), itertools.count()
        self._hazards = HazardLog()
        self._simulated: SimulatedRank | None = None
        if options.backend == "sim" or options.cluster.gpus:
            transport = owner if options.backend == "sim" else GlooTransport(owner)
            self._simulated = SimulatedRank(task.rank, options, transport, self._hazards.add)
        self._recorder = self._simulated.recorder if self._simulated else Recorder(task.rank)
        self._recording = threading.Lock()
        self._parent = Parent(owner, options, self._hazards.add)

    def run(self, hooks: contextlib.ExitStack) -> Returned:
        self._prepare()
        rank = self._simulated
        for hook in self._simulating(rank) if rank else self._on_real_devices():
            hooks.enter_context(hook)
        hooks.enter_context(patched(os, "_exit", functools.partial(self._exit, os._exit)))
        if self._options.own_group:
            hooks.enter_context(self._parent.starting_ranks())
        else:
            self._owner.tell(messages.STARTED)
        with rank.running_program() if rank else contextlib.nullcontext():
            result = serialization.call(self._task.pickled)
            # Python waits for the program's threads and processes.
            threading._shutdown()  # type: ignore[attr-defined]
            multiprocessing.util._exit_function()  # type: ignore[attr-defined]
            if self._options.backend == "sim":  # where a handler's calls still get their answers
                atexit._run_exitfuncs()
        if self._options.backend == "nccl" and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return self._returned(result)

    def _returned(self, result: bytes) -> Returned:
        rank = self._simulated
        leftovers = rank.leftovers() if rank else Leftovers([], [])
        usage = rank.usage() if rank else None
        return Returned(result, list(self._hazards), leftovers, usage)

    def _exit(self, real: Callable[[int], NoReturn], status: int) -> NoReturn:
        if status == 0 and os.getpid() == self._process:  # a success, and no crash
            self._owner.tell(self._returned(pickle.dumps(None)))
            self._owner.may_finish.wait()
        real(status)

    def _prepare(self) -> None:
        task = self._task
        sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
        builtins.input = self._owner.input
        RankDebugger.install(task.rank)
        torch.set_default_dtype(task.default_dtype)
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(self._options.seed + task.rank)

    def _on_real_devices(self) -> Iterator[contextlib.AbstractContextManager[Any]]:
        options, size = self._options, self._options.cluster.world_size
        if not options.own_group:
            group = {"store": self._new_store(), "rank": self._task.rank, "world_size": size}
            start_group(options.backend, self._task.rank, size, **group, timeout=self._timeout())
            if options.backend == "nccl":
                warm_up_gpu()
        elif options.backend == "nccl":
            allow_shared_gpus(size)
        if options.trace:
            yield intercept(self._report)
        yield meeting_in(lambda address: self._new_store())
        yield default_timeout(self._timeout())
        # Backward on this thread, so that its calls are traced to the line that started it.
        yield torch.autograd.set_multithreading_enabled(False)

    def _simulating(self, rank: SimulatedRank) -> Iterator[contextlib.AbstractContextManager[Any]]:
        def current() -> SimulatedRank | None:
            return rank if os.getpid() == self._process else None  # a data loader's worker is none

        def start_call(requests: list[Request]) -> dist.Work | None:
            if isinstance(requests[0].group, SimulatedGroup):
                return communicating(current).start(requests)
            self._report(requests)
            return None

        def start_thread(thread: threading.Thread) -> None:
            if current():
                thread.run = rank.on_this_thread()(thread.run)  # type: ignore[method-assign]
            real_start(thread)

        real_start = threading.Thread.start
        os.environ.update(SIMULATION_VARIABLES)
        yield intercept(start_call)
        yield from rank_hooks(current, self._options, self._new_store)
        yield default_timeout(self._timeout())
        yield patched(threading.Thread, "start", functools.wraps(real_start)(start_thread))
        if not self._options.own_group:
            rank.start_default_group(self._new_store())
        yield rank.on_this_thread()

    def _report(self, requests: list[Request]) -> None:
        """Tell the owner of calls that the backend carries out."""
        with self._recording:
            for request in requests:
                event = self._recorder.record(request)
                if self._options.backend == "nccl" and event.index == 0:
                    _insist_on_nccl()
                if self._simulated:  # no wait on a real group is seen, so it counts from the start
                    for watch in self._options.watches:
                        watch.started(self._simulated, event, request.inputs)
                        watch.waited(self._simulated, event)
                self._owner.tell(Posted(event, is_alone=self._owner.is_alone()))

    def _timeout(self) -> timedelta:
        """A group's. It is later than the owner's, whose error says more than torch's."""
        return timedelta(seconds=(self._options.limits.timeout or 1800) + START_UP_SECONDS + 30)

    def _new_store(self) -> dist.Store:
        """One for each `init_process_group`, since a script may start afresh."""
        if self._parent.world or os.getpid() != self._process:
            raise NotImplementedError(
                "This process is not one of the ranks, so it cannot join a group. A script's ranks "
                "are either the script itself, or the processes that it starts before any group."
            )
        self._owner.tell(messages.JOINING)
        return dist.FileStore(os.path.join(self._task.folder, str(next(self._worlds))), -1)


def _finish_as_python_would() -> None:
    """A fork leaves by `os._exit`, which would skip exit handlers and lose what files buffer."""
    atexit._run_exitfuncs()
    vars(sys.modules["__main__"]).clear()  # which closes most of a script's files
    for each in gc.get_objects():  # few, since the fork server's are frozen
        if issubclass(type(each), io.IOBase):
            with contextlib.suppress(Exception):  # closed already
                each.flush()


def _insist_on_nccl() -> None:
    if dist.get_backend() == "gloo":
        raise RuntimeError("NCCL was asked for, but the script starts gloo. Use the backend gloo.")
