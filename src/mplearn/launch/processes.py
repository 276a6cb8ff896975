"""Start the processes of a run, pass their calls to the network, and end them.

Workers report every call, so the owner can match calls just as among threads. For the simulator it
also moves the data. For a real backend that names a mismatch before gloo aborts on it, and most
deadlocks long before any timeout (`hangs.py`).
"""

from __future__ import annotations

import contextlib
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

from mplearn.errors import Error, RankError, UsageError
from mplearn.launch import messages
from mplearn.launch.backends import (
    START_UP_SECONDS,
    backend_environment,
    check_world_size,
    loopback_environment,
    why_not_nccl,
)
from mplearn.launch.children import Child, end_all, listen
from mplearn.launch.hangs import GRACE_SECONDS, HangJudge
from mplearn.launch.messages import (
    Blocked,
    Matched,
    PackedTensor,
    Position,
    Posted,
    Prompt,
    Reply,
    Returned,
    Spawn,
)
from mplearn.launch.worker import RankTask
from mplearn.layout import Cluster
from mplearn.simulator.creation import NewGroup
from mplearn.simulator.network import Network, PendingCall
from mplearn.simulator.options import RunOptions
from mplearn.simulator.simulation import RawRun
from mplearn.torch_internals.operators import unobserved
from mplearn.tracing import Trace
from mplearn.tracing.failures import Failure
from mplearn.tracing.output import LabelledOutput
from mplearn.tracing.watchdog import EXPLAINING_SECONDS, Timeouts, Watchdog
from mplearn.tracing.watches import Sighting

_SHUTDOWN_SECONDS = 10.0
_RUNS_ON_RANKS = re.compile(
    r"mplearn\.(launch|parallel|models|training|checking|watching|course\.exercises)"
)


def run_on_processes(pickled: bytes, options: RunOptions) -> RawRun:
    """If the program spawns its own ranks, the outcome is that of the last ones, with all hazards."""
    cluster = options.cluster
    watchdog = Watchdog(options.limits, START_UP_SECONDS if options.backend == "nccl" else 0.0)
    spawned: list[RawRun] = []
    with _Team([pickled] * cluster.world_size, options, watchdog) as team:
        while spawns := team.run():
            programs = [program for spawn in spawns for program in spawn.programs]
            with _Team(programs, _for_spawned(len(programs), options), watchdog, team) as ranks:
                ranks.run()
                spawned.append(ranks.finish())
            team.tell_all(messages.JOINED)
        outcome = team.finish()
    if not spawned:
        return outcome
    hazards = [hazard for each in (outcome, *spawned) for hazard in each.hazards]
    return spawned[-1]._replace(hazards=hazards)


def rank_imports() -> list[str]:
    """What the fork server should have imported for a process that trains."""
    if torch.cuda.device_count():  # the rest may start CUDA, which a fork would not survive
        return ["mplearn.launch.worker"]
    in_use = [name for name in list(sys.modules) if _RUNS_ON_RANKS.match(name)]
    return ["mplearn.launch.worker", "torch._dynamo", *in_use]  # every optimizer imports dynamo


def _for_spawned(world_size: int, options: RunOptions) -> RunOptions:
    check_world_size(world_size, simulated=False)
    if options.backend == "nccl" and (reason := why_not_nccl(world_size, options.share_gpu)):
        raise UsageError(f"The script spawns its ranks, and they cannot use NCCL: {reason}.")
    nodes, gpus = options.cluster.nodes, options.cluster.gpus
    cluster = Cluster(world_size, nodes, gpus and max(gpus, world_size // nodes))
    return replace(options, cluster=cluster, may_spawn=False, spawned=True)


class _Team(contextlib.ExitStack):
    """The processes of one world, or the parents that spawn them."""

    def __init__(
        self,
        programs: Sequence[bytes],
        options: RunOptions,
        watchdog: Watchdog,
        parents: _Team | None = None,
    ) -> None:
        super().__init__()
        self._programs, self._options, self._parents = programs, options, parents
        self._watchdog, self._network = watchdog, Network(options)
        self._everyone = range(len(programs))
        self._leaders = self._everyone[:: options.cluster.ranks_per_node]  # each node's first
        self._members = self._everyone  # only the leaders, once they prove to be parents
        self._children: dict[int, Child] = {}
        self._outputs: list[LabelledOutput] = []
        self._returned: dict[int, Returned] = {}
        self._hangs = HangJudge(self._network, watchdog, self._returned, options.backend == "sim")
        self._spawns: dict[int, Spawn] = {}
        self._failures: list[Failure] = []
        self._gone: list[int] = []
        self._starting = set(self._everyone)
        self._folder = self.enter_context(tempfile.TemporaryDirectory(prefix="mplearn-"))
        self.callback(self._close)

    def run(self) -> list[Spawn]:
        """Until every process has returned, or every parent has asked for ranks. Raises otherwise."""
        # Whether a script is a rank or a parent shows only as it runs, and a parent runs once.
        self._start(self._leaders if self._options.may_spawn else self._everyone)
        if self._parents:
            self._parents._tell_pids([child.family.head.pid for child in self._children.values()])
        self._watchdog.note_progress()
        self._listen(None, until=lambda: self._is_done() or self._has_failed())
        if not self._is_done():
            raise self._explain()
        return [self._spawns.pop(rank) for rank in sorted(self._spawns)]

    def finish(self) -> RawRun:
        ends = [self._returned[rank] for rank in self._members]
        hazards = [hazard for end in ends for hazard in end.hazards]
        if self._options.backend == "sim" or self._options.cluster.gpus:
            hazards += self._network.hazards([end.leftovers for end in ends])
        hazards += self._network.trace_hazards()
        trace, forgotten = Trace(self._network.traces), self._network.traces.forgotten
        self.tell_all(messages.FINISH)
        self._listen(_SHUTDOWN_SECONDS, until=lambda: len(self._gone) == len(ends))
        usage = [end.usage for end in ends if end.usage]
        return RawRun([end.result for end in ends], trace, hazards, usage, forgotten)

    def tell_all(self, request: str) -> None:
        for child in self._children.values():
            child.tell(request)

    def _tell_pids(self, pids: list[int]) -> None:
        share = len(pids) // len(self._leaders)
        for node, rank in enumerate(self._leaders):
            self._children[rank].tell(Reply(pids[node * share : (node + 1) * share]))

    def _start(self, ranks: Iterable[int]) -> None:
        options, imports = self._options, rank_imports()
        variables = loopback_environment()
        if options.backend != "sim":
            variables |= backend_environment(options.backend, options.share_gpu)
        for rank in [
            rank for rank in ranks if rank in self._members and rank not in self._children
        ]:
            dtype = torch.get_default_dtype()
            task = RankTask(self._programs[rank], rank, options, self._folder, dtype)
            out, err = (
                LabelledOutput.for_rank(stream, rank) for stream in (sys.stdout, sys.stderr)
            )
            self._outputs += [out, err]
            environment = variables | options.cluster.environment(rank)
            self._children[rank] = Child(task, environment, out, err, imports)

    def _close(self) -> None:
        end_all(list(self._children.values()))
        for output in self._outputs:
            output.finish()

    def _is_done(self) -> bool:
        if self._spawns:
            return len(self._spawns) == len(self._leaders)
        return len(self._returned) == len(self._members)

    def _has_failed(self) -> bool:
        if self._parents:
            self._parents._poll(0)
            if self._parents._failures or self._parents._gone:
                raise self._parents._explain()
        if self._failures or self._gone or self._watchdog.has_expired():
            return True
        return self._hangs.is_stuck(len(self._members))

    def _explain(self) -> Error:
        self.tell_all(messages.WHERE)
        self._listen(GRACE_SECONDS, until=lambda: bool(self._gone) or self._is_settled())
        if self._gone:  # the other ranks' errors follow from that
            self._poll(0)
            self._network.check_incomplete_calls()  # gloo aborts as soon as two ranks differ
            return self._death(self._gone[0])
        if self._failures:
            if self._options.backend == "sim":  # no simulated rank fails because another did
                self._failures.sort(key=lambda failure: failure.rank)
            failure = self._failures[0]
            if self._network.may_explain(failure.rank):
                self._listen(EXPLAINING_SECONDS, lambda: bool(self._gone) or self._is_settled())
            return self._network.explained(failure.as_error())
        return self._hangs.explain(self._children, len(self._members))

    def _is_settled(self) -> bool:
        """Whether no simulated rank has anything more to say."""
        quiet = {*self._returned, *self._hangs.waits(), *(each.rank for each in self._failures)}
        return self._options.backend == "sim" and len(quiet) == len(self._children)

    def _death(self, rank: int) -> RankError:
        ending = self._children[rank].ending()
        lines = [f"Rank {rank}'s process {ending}."]
        if calls := self._network.traces[rank]:
            last = calls[-1]
            lines.append(f"Its last call was {last.describe()}:\n  {last.location.with_source()}")
        if "SIGKILL" in ending:
            lines.append("The system does that to a process when memory runs out.")
        return RankError("\n".join(lines), rank)

    def _listen(self, seconds: float | None, until: Callable[[], bool]) -> None:
        deadline = time.monotonic() + (seconds or float("inf"))
        while not until() and (left := deadline - time.monotonic()) > 0:
            self._poll(min(left, 0.1))

    def _poll(self, seconds: float) -> None:
        living = {child: rank for rank, child in self._children.items() if rank not in self._gone}
        for child in listen(list(living), seconds):
            self._receive_pending(living[child])

    def _receive_pending(self, rank: int) -> None:
        for _ in range(1000):  # a rank that never pauses must not keep the deadline from being seen
            try:
                if rank not in self._children or not self._children[rank].channel.poll():
                    return
                message = self._children[rank].channel.recv()
            except (EOFError, OSError):
                self._gone.append(rank)
                return
            self._note(rank, message)

    def _note(self, rank: int, message: object) -> None:
        match message:
            case Posted(event, payload):
                self._hangs.note(rank, message)
                self._watchdog.note_progress()
                if event.index > 0:  # past its first call, a script has started CUDA and NCCL
                    self._note_started(rank)
                with unobserved():
                    call = PendingCall(event, [tensor.open() for tensor in payload])
                    self._answer(self._network.post(call))
            case Blocked() | Position():
                self._hangs.note(rank, message)
            case list():
                for each in message:
                    self._note(rank, each)
            case Sighting():
                self._network.see(message)
            case NewGroup():
                self._start(self._everyone)
                self._network.creations.note(message)
            case messages.JOINING:
                self._start(self._everyone)
            case messages.STARTED:
                self._note_started(rank)
            case messages.IMPORTING:
                self._watchdog.note_progress()
            case Returned():
                self._start(self._everyone)
                self._note_started(rank)
                self._returned[rank] = message
            case Spawn() if rank in self._leaders:
                self._members, self._spawns[rank] = self._leaders, message
                end_all([self._children.pop(r) for r in set(self._children) - set(self._leaders)])
            case Prompt(text):
                self._children[rank].tell(self._ask_keyboard(text))
            case Failure():
                self._failures.append(message)
            case Error():
                raise message

    def _answer(self, calls: list[PendingCall]) -> None:
        for call in calls:
            event = call.event
            is_answered = self._options.backend == "sim" or event.kind == "new_group"
            if is_answered:
                result = None if call.result is None else PackedTensor.of(call.result)
                self._children[event.rank].tell(Matched(event.index, result, call.source))
            self._hangs.note_match(event, is_answered)

    def _note_started(self, rank: int) -> None:
        self._starting.discard(rank)
        if not self._starting:
            self._watchdog.note_started()

    def _ask_keyboard(self, prompt: str) -> Reply:
        self._watchdog.limits = Timeouts()  # a person takes as long as they like
        listen(list(self._children.values()), 0)  # what was printed comes before the prompt
        try:
            return Reply(input(prompt))
        except EOFError:
            return Reply(None)
