"""One simulated rank, be it a thread or a process: its calls, from their start to their results."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import NoReturn, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from mplearn.errors import Error, MismatchError
from mplearn.performance.meter import Meter
from mplearn.performance.usage import Usage
from mplearn.simulator import delivery
from mplearn.simulator.buffers import RACE, Buffers
from mplearn.simulator.creation import NewGroup
from mplearn.simulator.devices import Devices
from mplearn.simulator.handles import Handle, HandleTable
from mplearn.simulator.loading import misplaced_loads
from mplearn.simulator.measuring import Measuring
from mplearn.simulator.network import Leftovers, PendingCall
from mplearn.simulator.observer import RankObserver
from mplearn.simulator.options import RunOptions
from mplearn.simulator.placement import Placement, on_simulated_gpu
from mplearn.simulator.rules import check_call
from mplearn.torch_internals import function_modes
from mplearn.torch_internals.operators import Request, unobserved, write_count
from mplearn.tracing.events import Event
from mplearn.tracing.hazards import Hazard
from mplearn.tracing.locations import nearest_line
from mplearn.tracing.recorder import Recorder
from mplearn.tracing.watches import Sighting

_this_thread = threading.local()
_FEW_UNWAITED = 64


def is_simulated() -> bool:
    """Whether the caller is a rank of the simulator."""
    return getattr(_this_thread, "is_simulated", False)


class Transport(Protocol):
    """How a rank reaches the `Network`, and through it the other ranks."""

    def post(self, call: PendingCall) -> None: ...

    def wait(self, call: PendingCall) -> None:
        """Return once the call has its result."""

    def poll(self, call: PendingCall) -> None:
        """Give the call a chance to get its result."""

    def create(self, group: NewGroup) -> None: ...

    def tell(self, sighting: Sighting) -> None: ...

    def fail(self, error: Error) -> NoReturn: ...


class SimulatedRank:
    def __init__(
        self,
        number: int,
        options: RunOptions,
        transport: Transport,
        report: Callable[[Hazard], None],
    ) -> None:
        cluster = options.cluster
        self.number, self.options, self.transport, self.report = number, options, transport, report
        self.node, self.is_spawned = cluster.node_of(number), options.spawned
        self.devices = (
            Devices(number, cluster, report, options.seed + number) if cluster.gpus else None
        )
        self.observer = RankObserver(self.devices, Buffers(report))
        self.measuring: Measuring | None = None
        if self.devices and options.measure:
            self.devices.hardware = options.hardware
            self.measuring = Measuring(self.devices, options, transport)
        self.meter = (
            self.measuring.meter if self.measuring else Meter() if options.measure else None
        )
        self.handles = HandleTable(self._wait_for, transport.poll, report)
        self.recorder = Recorder(number, on_simulated_gpu if cluster.gpus else None)
        self.address: str | None = None  # where the program last asked the ranks to meet
        self._placement = Placement(cluster)
        self._undelivered: dict[int, PendingCall] = {}
        self._most_unwaited = 2 * _FEW_UNWAITED
        self._starting = threading.RLock()
        if self.devices:
            self.devices.check_placement = self._check_placement

    @contextlib.contextmanager
    def on_this_thread(self) -> Iterator[None]:
        _this_thread.is_simulated = self.options.backend == "sim"
        kernels = (
            self.devices.kernels.on_this_thread() if self.devices else contextlib.nullcontext()
        )
        try:
            self.observer.start_if_needed()
            # Backward must stay on the thread that starts it, which is the one that is observed.
            with torch.autograd.set_multithreading_enabled(False), kernels:
                yield
        finally:
            function_modes.switch_all_off()

    @contextlib.contextmanager
    def running_program(self) -> Iterator[None]:
        if self.devices:  # torch is told that there is no GPU, and would say so to the program
            warnings.filterwarnings("ignore", ".*pin_memory.* no accelerator is found")
        kernels = self.observer.watching_kernels(self.options)
        measuring = self.measuring.running_program() if self.measuring else contextlib.nullcontext()
        with self.meter or contextlib.nullcontext(), kernels, measuring:
            yield
        for hazard in misplaced_loads(self.devices, self.options.cluster) if self.devices else ():
            self.report(hazard)
        for watch in self.options.watches if self.has_values else ():
            watch.returned(self)

    @property
    def has_values(self) -> bool:
        return not (self.measuring and self.measuring.values.are_dropped)

    def usage(self) -> Usage | None:
        return source.usage() if (source := self.measuring or self.meter) else None

    def start_default_group(self, store: dist.Store) -> None:
        cluster = self.options.cluster
        if self.devices:
            self.devices.choose(cluster.local_rank(self.number))
        backend = "nccl" if self.devices else "gloo"
        dist.init_process_group(
            backend, store=store, rank=self.number, world_size=cluster.world_size
        )

    def create_group(self, name: str, members: tuple[int, ...], rank: int, size: int) -> None:
        """No `members` means a new default group, in which this rank calls itself `rank`."""
        if not members and not self.options.own_group:
            return
        everyone = self.options.cluster.world_size
        group = NewGroup.asked_for(self.number, everyone, name, members, rank, size, self.address)
        self.transport.create(group)
        if self.number in group.event.group:
            meeting = PendingCall(group.event)
            self.transport.post(meeting)
            self.transport.wait(meeting)
            for watch in self.options.watches if self.has_values else ():
                watch.waited(self, group.event)

    def tell(self, sighting: Sighting) -> None:
        self.transport.tell(sighting)

    def start(self, requests: list[Request]) -> Handle:
        with self._starting, unobserved():
            if self.options.recent_calls and len(self._undelivered) > self._most_unwaited:
                self._forget_abandoned()
            calls = [self._start(self.recorder.record(request), request) for request in requests]
        self.observer.start_if_needed()
        if self.devices and not calls[0].event.by_torch:
            tensors = [tensor for r in requests for tensor in (*r.inputs, *r.outputs)]
            self._check_placement(requests[0].group, calls[0].event.call, tensors)
        return self.handles.keep(Handle(self.handles, calls))

    def _wait_for(self, call: PendingCall, on_host: bool) -> None:
        if not call.delivered:
            self.transport.wait(call)
            with unobserved():
                self._deliver(call)
            self.observer.start_if_needed()
        self.observer.finished(call.event, call.on_stream, on_host)

    def _check_placement(
        self, group: dist.ProcessGroup | None, call: str, tensors: list[Tensor]
    ) -> None:
        assert self.devices
        with unobserved():
            location = nearest_line()
            for hazard in self._placement.hazards(self.devices, group, call, tensors, location):
                self.report(hazard)

    def leftovers(self) -> Leftovers:
        unwaited = [call.event for call in self._undelivered.values()]
        with unobserved():
            overwritten = [c.event for c in self._undelivered.values() if _is_overwritten_send(c)]
        return Leftovers(unwaited, list(self._placement.uses.values()), overwritten)

    def close(self) -> None:
        """Let go of the rank's tensors and groups now, rather than at some later collection."""
        self.handles.close()
        self._undelivered.clear()
        del self.recorder
        if self.devices:
            del self.devices.check_placement

    def _start(self, event: Event, request: Request) -> PendingCall:
        try:
            for hazard in check_call(request, event):
                self.report(hazard)
        except MismatchError as error:
            self.transport.fail(error)
        sent = self.measuring.started(event, request) if self.measuring else None
        sent = sent or [x.clone(memory_format=torch.contiguous_format) for x in request.inputs]
        write_counts = [write_count(tensor) for tensor in request.inputs]
        on_stream = self.observer.started(event, request)
        if self.meter:
            self.meter.started(event)
        payload = delivery.scaled(sent, request.factor)
        call = PendingCall(
            event, payload, sent, request.inputs, request.outputs, write_counts, request.group
        )
        call.on_stream = on_stream
        self._undelivered[event.index] = call
        for watch in self.options.watches if self.has_values else ():
            watch.started(self, event, request.inputs)
        self.transport.post(call)
        return call

    def _forget_abandoned(self) -> None:
        """A loop may drop a handle at every step. A few such calls are enough for the report."""
        within_reach, kinds = self.handles.within_reach(), set()
        for call in list(self._undelivered.values())[:-_FEW_UNWAITED]:
            event = call.event
            if event.by_torch or event.blocking or call in within_reach:
                continue
            if not call.matched and self.options.backend != "sim":  # gloo must be asked
                self.transport.poll(call)
            kind = event.stack, event.kind, event.backend, _is_overwritten_send(call)
            if call.matched and kind in kinds:
                del self._undelivered[event.index]
                self.observer.abandoned(event)
            elif call.matched:
                kinds.add(kind)
        self._most_unwaited = 2 * len(self._undelivered)

    def _deliver(self, call: PendingCall) -> None:
        event = call.event
        if self._undelivered.pop(event.index, None) is None:  # another thread has waited too
            return
        for watch in self.options.watches if self.has_values else ():
            watch.waited(self, event)
        if not event.by_torch and any(map(_changed, call.inputs, call.sent, call.write_counts)):
            message = f"The buffer of this {event.call} was changed before its `wait()`."
            fix = "Wait first, or pass a copy to the call."
            self.report(Hazard.at(event, "used_before_wait", message, RACE, fix))
        if self.meter:
            self.meter.waited(event)
        values = self.measuring and self.measuring.values
        if call.result is not None and not (
            values and values.skips(call.result, call.inputs, call.outputs)
        ):
            delivery.fill(call.outputs, call.result)
        self.observer.waited(event, call.outputs)
        call.inputs, call.outputs, call.sent, call.payload = [], [], [], []
        call.result, call.group, call.delivered = None, None, True


def _is_overwritten_send(call: PendingCall) -> bool:
    return call.event.kind == "send" and any(
        map(_changed, call.inputs, call.sent, call.write_counts)
    )


def _changed(buffer: Tensor, as_sent: Tensor, writes_at_start: int) -> bool:
    if write_count(buffer) == writes_at_start or as_sent.is_meta:
        return False
    # The write may have gone to another part of the same memory, so look at the values.
    return not bool(((buffer == as_sent) | (buffer.isnan() & as_sent.isnan())).all())
