"""What one rank does in a real process. It reports each call to its owner before making it."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import itertools
import os
import random
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from types import ModuleType

import numpy.random
import torch
import torch.distributed as dist

from mplearn.launch import serialization
from mplearn.launch.backends import START_UP_SECONDS, allow_shared_gpus, start_group, warm_up_gpu
from mplearn.launch.family import await_the_end
from mplearn.simulator.options import RunOptions
from mplearn.torch_internals.groups import meeting_in
from mplearn.torch_internals.operators import Request, intercept
from mplearn.torch_internals.timeouts import default_timeout
from mplearn.tracing.failures import Failure
from mplearn.tracing.locations import Location, own_lines, walk
from mplearn.tracing.recorder import Recorder

WHERE, FINISH = "where", "finish"  # what the owner can ask


@dataclass(frozen=True)
class Position:
    """The answer to WHERE."""

    stack: tuple[Location, ...]
    in_communication: bool


class Started:
    """The rank's group is ready, so the run's time limits can begin."""


@dataclass(frozen=True)
class RankTask:
    """Sends its owner `Event`s, then the pickled result (`bytes`) or a `Failure`."""

    pickled: bytes
    rank: int
    options: RunOptions
    folder: str  # private, for the files through which the ranks find each other
    default_dtype: torch.dtype

    def __call__(self, channel: Connection) -> None:
        owner = _Owner(channel)
        recorder = Recorder(self.rank)

        def report(requests: list[Request]) -> None:
            if self.options.backend == "nccl" and not recorder.events:
                _insist_on_nccl()
            for request in requests:
                owner.tell(recorder.record(request))

        try:
            stores = self._stores()
            self._prepare(stores)
            if not self.options.own_group:
                owner.tell(Started())
            # Backward on this thread, so that its calls are traced to the line that started it.
            with (
                intercept(report) if self.options.trace else contextlib.nullcontext(),
                meeting_in(stores.__next__),
                default_timeout(self._timeout()),
                torch.autograd.set_multithreading_enabled(False),
            ):
                result = serialization.call(self.pickled)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            owner.tell(result)
        except BaseException as error:
            owner.tell(Failure.of(self.rank, error))
        # Leaving now would break the other ranks' connections, and bury the cause in their errors.
        owner.may_finish.wait()
        _finish_as_python_would()
        if dist.is_initialized():
            dist.destroy_process_group()

    def _timeout(self) -> timedelta:
        """A group's. It is later than the owner's, whose error says more than torch's."""
        return timedelta(seconds=(self.options.limits.timeout or 1800) + START_UP_SECONDS + 30)

    def _stores(self) -> Iterator[dist.Store]:
        """A new one for each `init_process_group`, since a script may start afresh."""
        for number in itertools.count():
            yield dist.FileStore(os.path.join(self.folder, str(number)), -1)

    def _prepare(self, stores: Iterator[dist.Store]) -> None:
        sys.modules["__main__"] = ModuleType("__main__")
        torch.set_default_dtype(self.default_dtype)
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(self.options.seed + self.rank)
        size = self.options.cluster.world_size
        if not self.options.own_group:
            group = {"store": next(stores), "rank": self.rank, "world_size": size}
            start_group(self.options.backend, self.rank, size, **group, timeout=self._timeout())
            if self.options.backend == "nccl":
                warm_up_gpu()
        elif self.options.backend == "nccl":
            allow_shared_gpus(size)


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


class _Owner:
    """The channel, with a thread that answers the owner while the rank is busy or stuck."""

    def __init__(self, channel: Connection) -> None:
        self.may_finish = threading.Event()
        self._channel = channel
        self._sending = threading.Lock()
        self._rank_thread = threading.get_ident()
        threading.Thread(target=self._answer, daemon=True).start()

    def tell(self, message: object) -> None:
        with self._sending:
            self._channel.send(message)

    def _answer(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if self._channel.recv() == FINISH:
                    self.may_finish.set()
                else:
                    self.tell(self._position())
        await_the_end()

    def _position(self) -> Position:
        frames = walk(sys._current_frames()[self._rank_thread])
        stack = own_lines(frames)
        in_c10d = any(f.f_code.co_filename.endswith("distributed_c10d.py") for f in frames)
        return Position(stack, in_c10d)
