"""Run a function on real worker processes, and say what went wrong if it fails.

Workers report every call, so the owner can match calls just as the simulator does. That names a
mismatch before gloo aborts on it, and most deadlocks long before any timeout.
"""

import contextlib
import re
import sys
import tempfile
import time
from collections.abc import Callable

import torch

from mplearn.errors import Error, RankError
from mplearn.launch.backends import START_UP_SECONDS, backend_environment, loopback_environment
from mplearn.launch.children import Child, end_all, listen
from mplearn.launch.worker import FINISH, WHERE, Position, RankTask, Started
from mplearn.simulator.options import RunOptions
from mplearn.tracing import Event, Trace
from mplearn.tracing.agreement import check_agreement
from mplearn.tracing.diagnosis import Wait, deadlock, wait_table
from mplearn.tracing.failures import Failure
from mplearn.tracing.matching import Matcher
from mplearn.tracing.output import LabelledOutput
from mplearn.tracing.watchdog import Timeouts, Watchdog

_GRACE_SECONDS = 0.3  # for the message that explains another to arrive
_SILENT_SECONDS = 1.0
_SHUTDOWN_SECONDS = 10.0
_RUNS_ON_RANKS = re.compile(
    r"mplearn\.(launch|parallel|models|training|checking|course\.exercises)"
)


def run_on_processes(pickled: bytes, options: RunOptions) -> tuple[list[bytes], Trace]:
    cluster, dtype = options.cluster, torch.get_default_dtype()
    variables = loopback_environment() | backend_environment(options.backend, options.share_gpu)
    with (
        tempfile.TemporaryDirectory(prefix="mplearn-") as folder,
        contextlib.closing(_Team(cluster.world_size)) as team,
    ):
        for rank in range(cluster.world_size):
            task = RankTask(pickled, rank, options, folder, dtype)
            team.start(task, variables | cluster.environment(rank))
        start_up = START_UP_SECONDS if options.backend == "nccl" else 0.0
        return team.results(Watchdog(options.limits, start_up)), Trace(team.traces)


def rank_imports() -> list[str]:
    """What the fork server should have imported for a process that trains."""
    if torch.cuda.device_count():  # the rest may start CUDA, which a fork would not survive
        return ["mplearn.launch.worker"]
    in_use = [name for name in list(sys.modules) if _RUNS_ON_RANKS.match(name)]
    return ["mplearn.launch.worker", "torch._dynamo", *in_use]  # every optimizer imports dynamo


class _Team:
    def __init__(self, world_size: int) -> None:
        self.traces: list[list[Event]] = [[] for _ in range(world_size)]
        self._children: list[Child] = []
        self._outputs: list[LabelledOutput] = []
        self._matcher = Matcher()
        self._results: dict[int, bytes] = {}
        self._failures: list[Failure] = []
        self._positions: dict[int, Position] = {}
        self._gone: list[int] = []
        self._starting = set(range(world_size))
        self._watchdog = Watchdog(Timeouts())
        self._imports = rank_imports()

    def close(self) -> None:
        end_all(self._children)
        for output in self._outputs:
            output.finish()

    def start(self, task: RankTask, variables: dict[str, str]) -> None:
        outputs = [LabelledOutput.for_rank(s, task.rank) for s in (sys.stdout, sys.stderr)]
        self._outputs += outputs
        self._children.append(Child(task, variables, outputs[0], outputs[1], self._imports))

    def results(self, watchdog: Watchdog) -> list[bytes]:
        everyone, self._watchdog = len(self._children), watchdog
        self._listen(None, until=lambda: len(self._results) == everyone or self._has_failed())
        if len(self._results) < everyone:
            raise self._explain()
        self._tell_all(FINISH)
        self._listen(_SHUTDOWN_SECONDS, until=lambda: len(self._gone) == everyone)
        return [self._results[rank] for rank in range(everyone)]

    def _has_failed(self) -> bool:
        return (
            bool(self._failures or self._gone) or self._watchdog.has_expired() or self._is_stuck()
        )

    def _is_stuck(self) -> bool:
        """Whether the calls so far show that the run cannot finish.

        Only after a silence: a backend lets some calls return before their partners arrive.
        """
        if self._watchdog.silence() < _SILENT_SECONDS:
            return False
        blocked = [wait for wait in self._waits().values() if wait.event.blocking]
        return len(blocked) + len(self._results) == len(self._children) or any(
            not self._results.keys().isdisjoint(wait.needs)
            for wait in blocked
            if wait.event.peer is not None or not wait.event.is_transfer
        )

    def _waits(self) -> dict[int, Wait]:
        """Each unfinished rank's oldest call that has no match."""
        unmatched = sorted(self._matcher.unmatched(), key=lambda e: (e.rank, -e.index))
        oldest = {event.rank: event for event in unmatched if event.rank not in self._results}
        return {rank: Wait(event, self._matcher.missing(event)) for rank, event in oldest.items()}

    def _explain(self) -> Error:
        self._tell_all(WHERE)
        self._listen(_GRACE_SECONDS, until=lambda: bool(self._gone))
        if self._gone:  # the other ranks' errors follow from that
            return self._death(self._gone[0])
        if self._failures:
            return self._failures[0].as_error()
        waits = self._waits()
        busy = [r for r in range(len(self._children)) if r not in self._results and r not in waits]
        if not self._is_stuck() and (
            busy or not waits or self._watchdog.silence() < _GRACE_SECONDS
        ):
            rank = min(busy or [0], key=self._is_in_communication)
            stack = self._positions[rank].stack if rank in self._positions else ()
            others = f"Meanwhile:\n{wait_table(list(waits.values()))}" if waits else ""
            return self._watchdog.overrun(rank, stack, others)
        return deadlock(list(waits.values()), self._results.keys(), self.traces)

    def _is_in_communication(self, rank: int) -> bool:
        return rank in self._positions and self._positions[rank].in_communication

    def _death(self, rank: int) -> RankError:
        ending = self._children[rank].ending()
        lines = [f"Rank {rank}'s process {ending}."]
        if self.traces[rank]:
            last = self.traces[rank][-1]
            lines.append(f"Its last call was {last.describe()}:\n  {last.location.with_source()}")
        if "SIGKILL" in ending:
            lines.append("The system does that to a process when memory runs out.")
        return RankError("\n".join(lines), rank)

    def _tell_all(self, request: str) -> None:
        for child in self._children:
            child.tell(request)

    def _listen(self, seconds: float | None, until: Callable[[], bool]) -> None:
        deadline = time.monotonic() + (seconds or float("inf"))
        while not until() and (left := deadline - time.monotonic()) > 0:
            living = {child: r for r, child in enumerate(self._children) if r not in self._gone}
            for child in listen(list(living), min(left, 0.1)):
                self._receive_pending(living[child])

    def _receive_pending(self, rank: int) -> None:
        channel = self._children[rank].channel
        for _ in range(1000):  # a rank that never pauses must not keep the deadline from being seen
            try:
                if not channel.poll():
                    return
                message = channel.recv()
            except (EOFError, OSError):
                self._gone.append(rank)
                return
            self._note(rank, message)

    def _note(self, rank: int, message: object) -> None:
        # A script starts CUDA and NCCL itself. They have started once it is past its first call.
        if isinstance(message, Started | bytes) or (isinstance(message, Event) and message.index):
            self._starting.discard(rank)
            if not self._starting:
                self._watchdog.note_started()
        match message:
            case Event():
                self._watchdog.note_progress()
                self.traces[rank].append(message)
                if matched := self._matcher.post(message):
                    check_agreement(matched, self.traces)
            case bytes():
                self._results[rank] = message
            case Failure():
                self._failures.append(message)
            case Position():
                self._positions[rank] = message
