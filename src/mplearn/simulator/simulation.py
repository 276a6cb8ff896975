"""One simulated run, from set-up to tear-down."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from mplearn.errors import UsageError
from mplearn.performance.meter import Meter
from mplearn.simulator.batches import watched_batches
from mplearn.simulator.buffers import Buffers
from mplearn.simulator.creation import GroupCreations
from mplearn.simulator.cuda import simulated_cuda
from mplearn.simulator.devices import Devices, here
from mplearn.simulator.handles import Handle, HandleTable
from mplearn.simulator.isolation import Isolation, isolated_ranks
from mplearn.simulator.network import Network
from mplearn.simulator.observer import RankObserver
from mplearn.simulator.options import RunOptions
from mplearn.simulator.placement import Placement
from mplearn.simulator.process_calls import ProcessCalls
from mplearn.simulator.scheduler import Scheduler, deferred_interrupt
from mplearn.torch_internals import function_modes, gpu_paths, groups, meshes
from mplearn.torch_internals.operators import Request, intercept, unobserved
from mplearn.tracing import Hazard, Trace
from mplearn.tracing.locations import UNKNOWN

_Outcome = tuple[list[Any], Trace, list[Hazard]]

_one_at_a_time = threading.Lock()  # a simulation swaps state that belongs to the whole process
_this_thread = threading.local()


def is_simulated() -> bool:
    """Whether the caller is a simulated rank."""
    return getattr(_this_thread, "is_rank", False)


def separate_gpu_rng() -> None:
    """If the caller is a rank with simulated GPUs, give them an RNG state of their own."""
    if devices := getattr(_this_thread, "devices", None):
        devices.rng.separate()


def simulate(
    program: Callable[[], Any], options: RunOptions, meters: Sequence[Meter] = ()
) -> _Outcome:
    """Run `program()` on every rank, each as if in a new process."""
    if is_simulated():
        raise UsageError("A rank cannot start a simulation of its own. Call it outside the ranks.")
    with (
        _one_at_a_time,
        deferred_interrupt() as interrupted,
        _torch_settings(),
        _fewer_collections(),
        isolated_ranks(options.cluster, options.folders, options.seed) as isolation,
    ):
        return _Simulation(program, options, meters, isolation).run(interrupted)


class _Simulation:
    def __init__(
        self,
        program: Callable[[], Any],
        options: RunOptions,
        meters: Sequence[Meter],
        isolation: Isolation,
    ) -> None:
        self._program, self._options, self._meters = program, options, meters
        cluster, size = options.cluster, options.cluster.world_size
        self._results: dict[int, Any] = {}
        self._hazards: list[Hazard] = []
        report = self._hazards.append
        self._observers = [
            RankObserver(Devices(rank, cluster, report) if cluster.gpus else None, Buffers(report))
            for rank in range(size)
        ]
        self._scheduler = Scheduler(
            size, self._be_rank, isolation.switch, lambda: self._network.deadlock()
        )
        self._network = Network(self._scheduler, self._observers, meters, report, options.trace)
        self._handles = HandleTable(self._network, self._scheduler, self._observers)
        self._creations = GroupCreations(self._scheduler, self._network, cluster, options.own_group)
        self._placement = Placement(cluster)
        self._process_calls = ProcessCalls(self._scheduler)
        self._store = dist.HashStore()

    def run(self, interrupted: Callable[[], bool]) -> _Outcome:
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            for hook in self._hooks():
                stack.enter_context(hook)
            self._scheduler.run(self._options.limits, interrupted)
            hazards = [*self._hazards, *self._network.leftovers(), *self._creations.hazards()]
        results = [self._results.pop(rank) for rank in sorted(self._results)]
        return results, Trace(self._network.traces), hazards

    def _close(self) -> None:
        self._handles.close()
        self._network.close()
        self._scheduler.close()

    def _hooks(self) -> Iterator[contextlib.AbstractContextManager[Any]]:
        yield intercept(self._start)
        yield groups.simulated_groups(self._creations.note)
        yield groups.meeting_in(lambda: self._store)
        yield groups.before_future_waits(self._handles.settle)
        yield meshes.meshes_by_rank(self._rank)
        yield meshes.checkpoints_saved_at_once(self._scheduler.is_rank_thread)
        yield function_modes.in_every_backward(self._during_backward)
        yield gpu_paths.profiler_refused(self._refuse_profiler)
        yield watched_batches(self._hazards.append)
        yield self._process_calls.redirected()
        if self._options.cluster.gpus:
            yield simulated_cuda(self._devices, self._check_placement)

    def _be_rank(self, rank: int) -> None:
        _this_thread.is_rank, _this_thread.devices = True, self._observers[rank].devices
        torch.init_num_threads()  # or a first matmul would start a pool, whatever the setting
        meter = self._meters[rank] if self._meters else contextlib.nullcontext()
        try:
            if not self._options.own_group:
                self._start_default_group(rank)
            observer = self._observers[rank]
            observer.start_if_needed()
            # Backward must stay on the rank's thread, which is the one that holds the baton.
            kernels = observer.watching_kernels(self._options.counts_memory)
            with torch.autograd.set_multithreading_enabled(False), meter, kernels:
                self._results[rank] = self._program()
                self._process_calls.run_exit_handlers(rank)
        finally:
            function_modes.switch_all_off()
            groups.forget_groups()

    def _start_default_group(self, rank: int) -> None:
        cluster, devices = self._options.cluster, self._observers[rank].devices
        if devices:
            devices.choose(cluster.local_rank(rank))
        backend = "nccl" if devices else "gloo"
        dist.init_process_group(
            backend, store=self._store, rank=rank, world_size=cluster.world_size
        )

    def _start(self, requests: list[Request]) -> Handle:
        handle = self._handles.new(self._network.start(requests))
        event = handle.calls[0].event
        if self._options.cluster.gpus and not event.by_torch:
            tensors = [tensor for r in requests for tensor in (*r.inputs, *r.outputs)]
            self._check_placement(requests[0].group, event.call, tensors)
        return handle

    def _check_placement(
        self, group: dist.ProcessGroup | None, call: str, tensors: list[torch.Tensor]
    ) -> None:
        if devices := self._devices():
            with unobserved():
                self._hazards += self._placement.hazards(
                    devices, group, call, tensors, here() or UNKNOWN
                )

    def _refuse_profiler(self) -> None:
        if self._scheduler.is_rank_thread():
            raise NotImplementedError(
                "The simulator cannot simulate torch's profiler, of which a process has only one. "
                "Use measure=True (--measure) for a predicted timeline, or profile on gloo or NCCL."
            )

    def _rank(self) -> int | None:
        return self._scheduler.holder if self._scheduler.is_rank_thread() else None

    def _devices(self) -> Devices | None:
        rank = self._rank()
        return None if rank is None else self._observers[rank].devices

    def _during_backward(self) -> contextlib.AbstractContextManager[None]:
        rank = self._rank()
        return contextlib.nullcontext() if rank is None else self._observers[rank].during_backward()


@contextlib.contextmanager
def _torch_settings() -> Iterator[None]:
    """One compute thread, as under torchrun. Switches that scripts throw are put back afterwards."""
    threads, precision = torch.get_num_threads(), torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    deterministic = torch.are_deterministic_algorithms_enabled()
    anomalies = torch.is_anomaly_enabled()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_anomaly_enabled(anomalies)
        torch.backends.mkldnn.matmul.fp32_precision = precision  # type: ignore[attr-defined]
        if deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(deterministic)


@contextlib.contextmanager
def _fewer_collections() -> Iterator[None]:
    """The ranks' objects are all alive together, and Python would keep searching them for garbage."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 10_000), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
