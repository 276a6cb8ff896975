"""Carry out the ranks' calls: match them, move the data, and make ranks wait for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mplearn.errors import DeadlockError, MismatchError
from mplearn.performance.meter import Meter
from mplearn.simulator import delivery
from mplearn.simulator.buffers import RACE
from mplearn.simulator.observer import RankObserver
from mplearn.simulator.placement import on_simulated_gpu
from mplearn.simulator.rules import check_call
from mplearn.simulator.scheduler import Scheduler, Stopped
from mplearn.torch_internals.operators import Request, unobserved, write_count
from mplearn.tracing.agreement import check_agreement
from mplearn.tracing.diagnosis import Wait, deadlock, wait_table
from mplearn.tracing.events import Event
from mplearn.tracing.hazards import Hazard
from mplearn.tracing.matching import Matcher
from mplearn.tracing.recorder import Recorder


@dataclass(eq=False)
class PendingCall:
    """One rank's part in a communication, from its start until the rank has waited for it."""

    event: Event
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    sent: list[Tensor] = field(default_factory=list)  # the inputs as they were at the start
    write_counts: list[int] = field(default_factory=list)
    payload: list[Tensor] = field(default_factory=list)  # `sent`, times PREMUL_SUM's factor
    result: Tensor | None = None
    source: int = -1  # for a receive, the sender's rank in the group
    matched: bool = False
    delivered: bool = False


class Network:
    def __init__(
        self,
        scheduler: Scheduler,
        observers: Sequence[RankObserver],
        meters: Sequence[Meter],
        report: Callable[[Hazard], None],
        trace: bool = True,
    ) -> None:
        world_size, self._is_traced = len(observers), trace
        self.report = report
        self._observers, self._meters = observers, meters
        on_gpu = on_simulated_gpu if observers[0].devices else None
        self.recorders = [Recorder(rank, trace, on_gpu) for rank in range(world_size)]
        self.traces = [recorder.events for recorder in self.recorders]
        self._scheduler = scheduler
        self._matcher = Matcher()
        self._undelivered: dict[tuple[int, int], PendingCall] = {}
        self._waiting: dict[int, PendingCall] = {}

    def start(self, requests: list[Request]) -> list[PendingCall]:
        rank = self.running_rank()
        with unobserved():
            calls = [self._start(self.recorders[rank].record(r), r) for r in requests]
        self._scheduler.watchdog.note_progress()
        self._observers[rank].start_if_needed()
        return calls

    def running_rank(self) -> int:
        if self._scheduler.stopped:
            raise Stopped
        if not self._scheduler.is_rank_thread():
            raise NotImplementedError(
                "The simulator cannot follow communication from a thread that a rank started. "
                'Make the call on the rank\'s own thread, or use backend="gloo".'
            )
        return self._scheduler.holder

    def meet(self, event: Event) -> None:
        """Wait for the other members in a call that moves no data and is not traced."""
        call = PendingCall(event)
        self._post(call)
        self.wait_for(call)

    def wait_for(self, call: PendingCall) -> None:
        if call.delivered:
            return
        rank = self.running_rank()
        if not call.matched:
            self._waiting[rank] = call
            self._scheduler.sleep()
        elif not call.event.is_transfer:
            self.let_others_run()  # so that ranks leave a collective, and print, in rank order
        with unobserved():
            self._deliver(call)
        self._observers[rank].start_if_needed()

    def let_others_run(self) -> None:
        self.running_rank()
        self._scheduler.let_others_run()

    def deadlock(self) -> DeadlockError:
        return self._deadlock([self._waiting[rank].event for rank in sorted(self._waiting)])

    def leftovers(self) -> Iterator[Hazard]:
        """Judge the calls that were never waited on, once every rank has returned."""
        if stuck := [event for event in self._matcher.unmatched() if not event.is_transfer]:
            raise self._deadlock(list({event.rank: event for event in reversed(stuck)}.values()))
        for call in self._undelivered.values():
            event = call.event
            if not call.matched:
                message = f"This {event.describe()} has no partner, and was never waited on."
                fix = "Give each send one receive, and wait on both."
                yield Hazard.at(event, "no_partner", message, "NCCL, which hangs", fix)
            elif not event.by_torch:  # DTensor only waits for results that someone uses
                message = f"This {event.describe()} was started and never waited on."
                fix = "Keep its handle, and call `.wait()` on it before you use the buffer."
                yield Hazard.at(event, "never_waited", message, RACE, fix)

    def close(self) -> None:
        """Let go of the ranks' tensors and groups now, rather than at some later collection."""
        for held in (self._undelivered, self._waiting, self.recorders):
            held.clear()

    def _deadlock(self, events: list[Event]) -> DeadlockError:
        waits = [Wait(event, self._matcher.missing(event)) for event in events]
        returned = self._scheduler.returned - {event.rank for event in events}
        if not self._is_traced:
            summary = "The ranks are stuck. Run it with trace=True to see why."
            return DeadlockError(f"{summary}\n{wait_table(waits)}", tuple(waits))
        return deadlock(waits, returned, self.traces)

    def _start(self, event: Event, request: Request) -> PendingCall:
        try:
            for hazard in check_call(request, event):
                self.report(hazard)
        except MismatchError as error:
            self._scheduler.fail(error)
        sent = [tensor.clone(memory_format=torch.contiguous_format) for tensor in request.inputs]
        write_counts = [write_count(tensor) for tensor in request.inputs]
        self._observers[event.rank].started(event, request)
        if self._meters:
            self._meters[event.rank].started(event)
        call = PendingCall(event, request.inputs, request.outputs, sent, write_counts)
        call.payload = delivery.scaled(sent, request.factor)
        self._post(call)
        return call

    def _post(self, call: PendingCall) -> None:
        self._undelivered[call.event.rank, call.event.index] = call
        events = self._matcher.post(call.event)
        if events is None:
            return
        try:
            check_agreement(events, self.traces)
        except MismatchError as error:
            self._scheduler.fail(error)
        calls = [self._undelivered[event.rank, event.index] for event in events]
        if call.event.is_transfer:
            calls[1].source = call.event.group.index(events[0].rank)
        for member, result in zip(calls, delivery.results(events, [c.payload for c in calls])):
            member.result, member.matched = result, True
            if self._waiting.get(member.event.rank) is member:
                del self._waiting[member.event.rank]
                self._scheduler.wake(member.event.rank)

    def _deliver(self, call: PendingCall) -> None:
        event = call.event
        if not event.by_torch and any(map(_changed, call.inputs, call.sent, call.write_counts)):
            message = f"The buffer of this {event.call} was changed before its `wait()`."
            fix = "Wait first, or pass a copy to the call."
            self.report(Hazard.at(event, "used_before_wait", message, RACE, fix))
        if self._meters and event.kind != "new_group":
            self._meters[event.rank].waited(event)
        if call.result is not None:
            delivery.fill(call.outputs, call.result)
        self._observers[event.rank].waited(event, call.outputs)
        del self._undelivered[event.rank, event.index]
        call.inputs, call.outputs, call.sent, call.payload = [], [], [], []
        call.result, call.delivered = None, True


def _changed(buffer: Tensor, as_sent: Tensor, writes_at_start: int) -> bool:
    if write_count(buffer) == writes_at_start or buffer.is_meta:
        return False
    # The write may have gone to another part of the same memory, so look at the values.
    return not bool(((buffer == as_sent) | (buffer.isnan() & as_sent.isnan())).all())
