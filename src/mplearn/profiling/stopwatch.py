"""Time workloads on real processes.

These workers are not `mplearn.run`'s. Those report every call to their owner, and that would be
timed too.
"""

from __future__ import annotations

import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mplearn.errors import RankError
from mplearn.launch.backends import loopback_environment, start_group
from mplearn.launch.children import Child, end_all, listen
from mplearn.launch.processes import rank_imports
from mplearn.layout import Cluster
from mplearn.profiling.sweeps import Point
from mplearn.profiling.workloads import Workload
from mplearn.tracing.output import LabelledOutput

_GRACE_SECONDS = 0.3  # for a death to show, when another rank's error only follows from it


class Laps(NamedTuple):
    """One rank's seconds in each timed step, and its allocator's peak if it is on a GPU."""

    forward: list[float]
    backward: list[float]
    peak_bytes: int | None


def slowest_median(by_rank: Sequence[Sequence[float]]) -> float:
    """A step is over when its last rank is. The median then sets aside the disturbed steps."""
    return statistics.median(map(max, zip(*by_rank)))


def time_steps(work: Workload, device: torch.device, warmup: int, repeats: int) -> Laps:
    on_gpu = device.type == "cuda"

    def synchronize() -> None:
        if on_gpu:
            torch.cuda.synchronize(device)

    def timed(action: Callable[..., Any], *arguments: object) -> tuple[Any, float]:
        dist.barrier()  # start together,
        synchronize()  # with nothing left in the GPU's queue
        start = time.perf_counter()
        result = action(*arguments)
        synchronize()  # stop when the work is done, not when it is queued
        return result, time.perf_counter() - start

    def step() -> tuple[float, float]:
        output, forward = timed(work.forward)
        _, backward = timed(work.backward, output)
        work.forget_gradients()
        return forward, backward

    for _ in range(warmup):
        step()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    forward, backward = map(list, zip(*(step() for _ in range(repeats))))
    return Laps(forward, backward, torch.cuda.max_memory_allocated(device) if on_gpu else None)


@dataclass(frozen=True)
class Stopwatch:
    backend: str
    warmup: int
    repeats: int
    timeout: float  # for one point

    @contextlib.contextmanager
    def launch(self, ranks: int) -> Iterator[Callable[[Point], list[Laps]]]:
        """Start the ranks, and give a function that times a point. After a RankError, start afresh."""
        children: list[Child] = []
        with tempfile.TemporaryDirectory(prefix="mplearn-") as folder:
            try:
                for rank in range(ranks):
                    variables = loopback_environment() | Cluster(ranks).environment(rank)
                    output = LabelledOutput.for_rank(sys.stderr, rank)  # stdout is the table's
                    worker = _Worker(self, rank, ranks, os.path.join(folder, "store"))
                    children.append(Child(worker, variables, output, output, rank_imports()))
                yield lambda point: self._time(point, children)
                with contextlib.suppress(RankError):  # every point is timed, whatever happens now
                    self._time(None, children)
            finally:
                end_all(children)

    def _time(self, point: Point | None, children: Sequence[Child]) -> list[Laps]:
        for child in children:
            child.tell(point)
        deadline, errors = time.monotonic() + self.timeout, []
        waiting = {child: rank for rank, child in enumerate(children)}
        laps = {}
        while waiting and (left := deadline - time.monotonic()) > 0:
            for child in listen(list(waiting), left):
                rank = waiting.pop(child)
                try:
                    laps[rank] = child.channel.recv()
                except (EOFError, OSError):
                    raise RankError(_death(rank, child), rank) from None
                if isinstance(laps[rank], str):
                    errors.append(RankError(f"Rank {rank} raised {laps[rank]}", rank))
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if errors:
            raise errors[0]
        if waiting:
            raise RankError(f"It took over {self.timeout:g} s. Raise timeout, or lower repeats.")
        return [laps[rank] for rank in range(len(children))]


def _death(rank: int, child: Child) -> str:
    ending = child.ending()
    cause = " The system does that when memory runs out." if "SIGKILL" in ending else ""
    return f"Rank {rank}'s process {ending}.{cause}"


@dataclass(frozen=True)
class _Worker:
    """Answers each point with its `Laps`, or with the text of an error. None tells it to finish."""

    stopwatch: Stopwatch
    rank: int
    ranks: int
    store: str

    def __call__(self, channel: Connection) -> None:
        settings = self.stopwatch
        try:
            device = self._join()
            while point := channel.recv():
                work = Workload(point, device)
                channel.send(time_steps(work, device, settings.warmup, settings.repeats))
                del work  # before the next is built
            dist.destroy_process_group()
            channel.send(None)
        except Exception as error:
            with contextlib.suppress(EOFError, OSError):
                channel.send(f"{type(error).__name__}: {error}".splitlines()[0])
                while True:  # leaving would bury the cause in the other ranks' errors
                    channel.recv()

    def _join(self) -> torch.device:
        torch.set_num_threads(1)  # or one rank would have more cores than each of several
        torch.manual_seed(0)
        start_group(
            self.stopwatch.backend,
            self.rank,
            self.ranks,
            store=dist.FileStore(self.store, -1),
            rank=self.rank,
            world_size=self.ranks,
            timeout=timedelta(seconds=self.stopwatch.timeout + 30),  # the owner's comes first
        )
        on_gpu = self.stopwatch.backend == "nccl"
        return torch.device("cuda", self.rank) if on_gpu else torch.device("cpu")
