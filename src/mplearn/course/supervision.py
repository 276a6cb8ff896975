"""Run a task in a disposable process, step by step, within limits of time and memory.

Time counts while the task computes or sleeps, but not while it queues for a core. A busy machine
therefore slows a right answer down without failing it.
"""

import contextlib
import ctypes
import functools
import io
import mmap
import os
import resource
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

import psutil  # type: ignore[import-untyped, unused-ignore]

from mplearn.errors import UsageError
from mplearn.launch.children import Child, listen
from mplearn.launch.family import await_the_end

Step = int | str  # a cell's number, or an exercise's id

_POLL = 0.05  # seconds
_CENSUS = 0.5  # seconds between searches for the processes that the task has started
_SECONDS_TO_START = 60.0
_GRACE = 2.0  # seconds for an interrupted step to end
_LINUX = sys.platform == "linux"


@dataclass(frozen=True)
class Limits:
    seconds: float  # for each step
    memory: int | None = None  # bytes, beyond what torch and mplearn take

    @property
    def too_slow(self) -> str:
        return f"did not finish within {self.seconds:g} s"

    @property
    def too_large(self) -> str:
        return f"needed more than {(self.memory or 0) / 1e6:,.0f} MB of memory"


@dataclass(frozen=True)
class Crash:
    step: Step | None  # None if the task never began one
    problem: str


class Clock:
    """The seconds charged to a task, in a file that it shares with its supervisor."""

    def __init__(self, descriptor: int) -> None:
        self._seconds = ctypes.c_double.from_buffer(mmap.mmap(descriptor, 8))

    def advance(self, seconds: float) -> None:
        self._seconds.value += seconds

    def monotonic(self) -> float:
        return self._seconds.value


@dataclass(frozen=True)
class Supervisor:
    """As the task sees it."""

    channel: Connection
    clock: Clock
    limits: Limits

    def begin(self, step: Step) -> None:
        self.channel.send(("step", step))
        self.channel.recv()  # so that an interrupt meant for the last step cannot hit this one

    def report(self, message: Any) -> None:
        self.channel.send(("report", message))

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """In this block, running out of time raises KeyboardInterrupt before it ends the process."""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)


def supervise(
    task: Callable[[Supervisor], None],
    limits: Limits,
    variables: Mapping[str, str],
    imports: Sequence[str],
    interrupted: threading.Event,
) -> tuple[list[Any], Crash | None]:
    """What the task reported, and the step that ended it early. No process of it is left."""
    supervised, errors = functools.partial(_be_supervised, task, limits), io.StringIO()
    reports: list[Any] = []
    with (
        tempfile.TemporaryFile() as file,
        Child(supervised, variables, errors, errors, imports) as child,
    ):
        file.truncate(8)
        with contextlib.suppress(OSError):
            reduction.send_handle(child.channel, file.fileno(), child.family.head.pid)
        try:
            crash = _follow(child, Clock(file.fileno()), limits, interrupted, reports)
        finally:
            child.family.kill()  # the census has seen processes that nothing leads to any more
    if crash and crash.step is None:
        raise UsageError(": ".join([crash.problem, *errors.getvalue().strip().splitlines()[-1:]]))
    return reports, crash


def _be_supervised(task: Callable[[Supervisor], None], limits: Limits, channel: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    clock = Clock(reduction.recv_handle(channel))
    with open(os.devnull, "w") as nowhere:
        for output in (1, 2):
            os.dup2(nowhere.fileno(), output)
    _restrict(resource.RLIMIT_CORE, 0)
    if limits.memory:
        _restrict(resource.RLIMIT_FSIZE, limits.memory)
        if _LINUX:  # a backstop between polls, which macOS does not enforce
            _restrict(resource.RLIMIT_DATA, psutil.Process().memory_info().data + 2 * limits.memory)
    try:
        task(Supervisor(channel, clock, limits))
        channel.send(("done", None))
    except BaseException as error:
        channel.send(("error", f"raised {type(error).__name__}: {error}"))
    finally:
        await_the_end()


def _restrict(kind: int, limit: int) -> None:
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force already
        resource.setrlimit(kind, (limit, limit))


def _follow(
    child: Child, clock: Clock, limits: Limits, interrupted: threading.Event, reports: list[Any]
) -> Crash | None:
    step: Step | None = None
    deadline, was_warned = _SECONDS_TO_START, False
    growth: Counter[Step | None] = Counter()  # of memory, by step
    gauge = _Gauge(child)
    while not interrupted.is_set():
        has_spoken = listen([child], _POLL)
        seconds, memory = gauge.read()
        clock.advance(seconds)
        growth[step] += memory - growth.total()
        if limits.memory and memory > limits.memory:
            # Not always the last step: an earlier one may have left it no room.
            return Crash(growth.most_common(1)[0][0], limits.too_large)
        if has_spoken:
            try:
                kind, content = child.channel.recv()
            except (EOFError, OSError):
                return Crash(step, _ending(child))
            if kind == "done":
                return None
            if kind == "error":
                return Crash(step, content)
            if kind == "report":
                reports.append(content)
            else:
                child.tell(None)
                step, deadline, was_warned = content, clock.monotonic() + limits.seconds, False
        elif clock.monotonic() > deadline:
            if was_warned:
                return Crash(step, limits.too_slow)
            child.family.signal_head(signal.SIGINT)
            deadline, was_warned = deadline + min(_GRACE, limits.seconds), True
    raise KeyboardInterrupt


def _ending(child: Child) -> str:
    lives_on, ending = child.wait(5.0) is None, child.ending()
    if lives_on and "SIGKILL" in ending:
        return "closed the checker's files"
    return f"ended its process, which {ending}"


class _Gauge:
    """What a child uses, with every process that it has started."""

    def __init__(self, child: Child) -> None:
        self._family, self._inherited = child.family, child.inherited_bytes
        self._measured = self._counted = time.monotonic()
        self._cpu = 0.0

    def read(self) -> tuple[float, int]:
        """The seconds to charge since the last call, and the bytes in use."""
        if (now := time.monotonic()) > self._counted + _CENSUS:
            self._family.count()
            self._counted = time.monotonic()
        cpu, memory, wants_a_core = 0.0, 0, False
        for process in self._family.members:
            with contextlib.suppress(psutil.Error, OSError):
                cpu += sum(process.cpu_times()[:4])  # its own, and its finished children's
                memory += max(0, process.memory_info().rss - self._inherited)
                wants_a_core = wants_a_core or (_LINUX and _is_runnable(process.pid))
        elapsed, computed = now - self._measured, max(0.0, cpu - self._cpu)
        self._measured, self._cpu = now, cpu
        if not _LINUX:  # no thread states here, but the processor time is exact
            wants_a_core = computed > elapsed / 50
        asleep = 0.0 if wants_a_core else _POLL  # not `elapsed`: we may have been held up ourselves
        return min(elapsed, max(computed, asleep)), memory


def _is_runnable(pid: int) -> bool:
    """Whether any thread is running, or waits for a core or the disk."""
    for thread in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/stat", "rb") as stat:
            if stat.read().rpartition(b") ")[2][:1] in (b"R", b"D"):
                return True
    return False
