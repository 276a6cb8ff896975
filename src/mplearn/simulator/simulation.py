"""One simulated run whose ranks are threads, from set-up to tear-down."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from mplearn.errors import DeadlockError, Error, RankError
from mplearn.performance.usage import Usage
from mplearn.simulator.creation import NewGroup
from mplearn.simulator.hooks import communicating, rank_hooks
from mplearn.simulator.isolation import Isolation, isolated_ranks
from mplearn.simulator.network import Network, PendingCall
from mplearn.simulator.options import RunOptions
from mplearn.simulator.process_calls import ProcessCalls
from mplearn.simulator.rank import SimulatedRank
from mplearn.simulator.scheduler import Scheduler, Stopped, deferred_interrupt
from mplearn.simulator.sharing import sharing_noticed
from mplearn.torch_internals import gpu_paths, groups, meshes
from mplearn.torch_internals.operators import intercept
from mplearn.tracing import Hazard, Trace
from mplearn.tracing.hazards import HazardLog
from mplearn.tracing.watches import Sighting

_one_at_a_time = threading.Lock()  # a simulation swaps state that belongs to the whole process


class RawRun(NamedTuple):
    results: list[Any]
    trace: Trace
    hazards: list[Hazard]
    usage: list[Usage]  # empty unless the run is measured
    forgotten: int  # how many calls are no longer in the trace


def simulate(program: Callable[[], Any], options: RunOptions) -> RawRun:
    """Run `program()` on every rank, each as if in a new process."""
    with (
        _one_at_a_time,
        deferred_interrupt() as interrupted,
        _torch_settings(),
        _fewer_collections(),
        isolated_ranks(options.cluster, options.folders, options.seed) as isolation,
    ):
        return _Simulation(program, options, isolation).run(interrupted)


class _Simulation:
    """It is also every rank's `Transport`: a rank that must wait hands the baton on."""

    def __init__(
        self, program: Callable[[], Any], options: RunOptions, isolation: Isolation
    ) -> None:
        size = options.cluster.world_size
        self._program, self._options = program, options
        self._results: dict[int, Any] = {}
        self._hazards = HazardLog()
        self._ranks = [SimulatedRank(n, options, self, self._hazards.add) for n in range(size)]
        self._network = Network(options)
        self._scheduler = Scheduler(
            size, self._be_rank, isolation.switch, self._deadlock, self._network.may_explain
        )
        self._waiting: dict[int, PendingCall] = {}
        self._process_calls = ProcessCalls(self._scheduler)
        self._store = dist.HashStore()

    def run(self, interrupted: Callable[[], bool]) -> RawRun:
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            for hook in self._hooks():
                stack.enter_context(hook)
            try:
                self._scheduler.run(self._options.limits, interrupted)
            except RankError as error:
                self._network.explained(error)
                raise
            at_the_end = self._network.hazards([rank.leftovers() for rank in self._ranks])
            return RawRun(
                [self._results.pop(rank) for rank in sorted(self._results)],
                Trace(self._network.traces),
                [*self._hazards, *at_the_end, *self._network.trace_hazards()],
                [used for rank in self._ranks if (used := rank.usage())],
                self._network.traces.forgotten,
            )

    def post(self, call: PendingCall) -> None:
        self._scheduler.watchdog.note_progress()
        matched: list[PendingCall] = self._ask_network(self._network.post, call)
        for member in matched:
            if self._waiting.get(member.event.rank) is member:
                del self._waiting[member.event.rank]
                self._scheduler.wake(member.event.rank)

    def wait(self, call: PendingCall) -> None:
        self._check_running()
        if not call.matched:
            self._waiting[call.event.rank] = call
            self._scheduler.sleep()
        elif not call.event.is_transfer:
            self._scheduler.let_others_run()  # so ranks leave a collective, and print, in rank order

    def poll(self, call: PendingCall) -> None:
        self._check_running()
        self._scheduler.let_others_run()

    def create(self, group: NewGroup) -> None:
        self._ask_network(self._network.creations.note, group)

    def tell(self, sighting: Sighting) -> None:
        if not self._scheduler.stopped:  # a rank that is unwinding may still clean up its files
            self._ask_network(self._network.see, sighting)

    def fail(self, error: Error) -> NoReturn:
        self._scheduler.fail(error)

    def _ask_network(self, method: Callable[[Any], Any], argument: Any) -> Any:
        if self._scheduler.stopped:
            raise Stopped
        try:
            return method(argument)
        except Error as error:
            self.fail(error)

    def _check_running(self) -> None:
        if self._scheduler.stopped:
            raise Stopped
        communicating(self._current)

    def _deadlock(self) -> DeadlockError:
        events = [self._waiting[rank].event for rank in sorted(self._waiting)]
        return self._network.deadlock(events, self._scheduler.returned)

    def _close(self) -> None:
        while self._ranks:
            self._ranks.pop().close()
        self._waiting.clear()
        self._network.close()
        self._scheduler.close()

    def _hooks(self) -> Iterator[contextlib.AbstractContextManager[Any]]:
        is_rank_thread = self._scheduler.is_rank_thread
        yield intercept(lambda requests: communicating(self._current).start(requests))
        yield from rank_hooks(self._current, self._options, lambda: self._store)
        yield groups.registered_by_thread()
        yield meshes.checkpoints_saved_at_once(is_rank_thread)
        yield gpu_paths.profiler_refused(self._refuse_profiler)
        yield self._process_calls.redirected()
        if len(self._ranks) > 1 and self._options.may_share:
            yield sharing_noticed(is_rank_thread)

    def _be_rank(self, number: int) -> None:
        rank = self._ranks[number]
        torch.init_num_threads()  # or a first matmul would start a pool, whatever the setting
        try:
            if not self._options.own_group:
                rank.start_default_group(self._store)
            with rank.on_this_thread(), rank.running_program():
                self._results[number] = self._program()
                self._process_calls.run_exit_handlers(number)
        finally:
            groups.forget_groups()

    def _refuse_profiler(self) -> None:
        if self._scheduler.is_rank_thread():
            raise NotImplementedError(
                "A process has only one of torch's profilers, and these ranks share a process. "
                "Give each its own, with processes=True (--processes)."
            )

    def _current(self) -> SimulatedRank | None:
        is_rank = self._ranks and self._scheduler.is_rank_thread()
        return self._ranks[self._scheduler.holder] if is_rank else None


@contextlib.contextmanager
def _torch_settings() -> Iterator[None]:
    """One compute thread, as under torchrun. A script's matmul precision is undone afterwards."""
    threads, precision = torch.get_num_threads(), torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.mkldnn.matmul.fp32_precision = precision  # type: ignore[attr-defined]


@contextlib.contextmanager
def _fewer_collections() -> Iterator[None]:
    """The ranks' objects are all alive together, and Python would keep searching them for garbage."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 10_000), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
