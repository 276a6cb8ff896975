"""Carry a simulated NCCL group's calls over real gloo.

They go on flat copies of the buffers, since gloo refuses shapes and uneven sizes that NCCL takes.
"""

from __future__ import annotations

import _thread
import math
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from mplearn.errors import Error
from mplearn.launch.messages import Blocked, Posted
from mplearn.launch.owner import Owner
from mplearn.simulator import delivery
from mplearn.simulator.creation import NewGroup
from mplearn.simulator.network import PendingCall
from mplearn.torch_internals.operators import unobserved
from mplearn.tracing import Event
from mplearn.tracing.watches import Sighting

_InFlight = tuple[dist.Work, Callable[[], Tensor | None]]  # and how to get the result afterwards


class GlooTransport:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._in_flight: dict[int, _InFlight] = {}
        self._polled: dict[int, Future[Any]] = {}

    def post(self, call: PendingCall) -> None:
        event = call.event
        if event.kind == "new_group":
            return self._owner.post(call)
        self._owner.tell(Posted(event, is_alone=self._owner.is_alone()))
        gloo = call.group.carrier  # type: ignore[union-attr]
        data = delivery.joined(call.payload).clone() if call.payload else _buffer(event, 0)
        start = _transfer if event.is_transfer else _reduce if event.op else _exchange
        barrier = event.kind == "barrier"
        self._in_flight[event.index] = (
            (gloo.barrier(), _nothing) if barrier else start(gloo, event, data)
        )
        return None

    def wait(self, call: PendingCall) -> None:
        event = call.event
        if event.kind == "new_group":
            return self._owner.wait(call)
        if not call.matched:
            work, result = self._in_flight.pop(event.index)
            if self._owner.is_alone():
                self._owner.tell(Blocked(event.index, 0))
            polled = self._polled.pop(event.index, None)
            polled.result() if polled else work.wait()
            if event.kind == "recv":
                call.source = work._source_rank()
            with unobserved():
                call.result, call.matched = result(), True
        return None

    def poll(self, call: PendingCall) -> None:
        # gloo finishes a send or a receive only when it is waited on, so another thread does that.
        index = call.event.index
        if index not in self._polled:
            self._polled[index] = Future()
            _thread.start_new_thread(_wait_aside, (self._in_flight[index][0], self._polled[index]))
        if futures.wait([self._polled[index]], 0.001).done:
            self.wait(call)

    def create(self, group: NewGroup) -> None:
        self._owner.create(group)

    def tell(self, sighting: Sighting) -> None:
        self._owner.tell(sighting)

    def fail(self, error: Error) -> NoReturn:
        self._owner.fail(error)


def _wait_aside(work: dist.Work, outcome: Future[Any]) -> None:
    try:
        outcome.set_result(work.wait())
    except RuntimeError as error:
        outcome.set_exception(error)


def _transfer(gloo: Any, event: Event, data: Tensor) -> _InFlight:
    peer = None if event.peer is None else event.group.index(event.peer)
    if event.kind == "send":
        return gloo.send([data], peer, event.tag), _nothing
    buffer = _buffer(event, math.prod(event.shape))
    if peer is None:
        return gloo.recv_anysource([buffer], event.tag), lambda: buffer
    return gloo.recv([buffer], peer, event.tag), lambda: buffer


def _reduce(gloo: Any, event: Event, data: Tensor) -> _InFlight:
    options: Any = torch._C._distributed_c10d.AllreduceOptions()
    is_a_sum = event.op in ("avg", "premul_sum")  # the rank has applied its factor
    options.reduceOp = (
        dist.ReduceOp.SUM if is_a_sum else getattr(dist.ReduceOp, f"{event.op}".upper())
    )

    def result() -> Tensor | None:
        whole = delivery.average(data, len(event.group)) if event.op == "avg" else data
        if event.kind == "reduce_scatter":
            return delivery.cut(event, whole)[event.group.index(event.rank)]
        return whole if event.root in (None, event.rank) else None

    return gloo.allreduce([data], options), result


def _exchange(gloo: Any, event: Event, data: Tensor) -> _InFlight:
    """Every collective that only moves values is an all-to-all, with some of its shards empty."""

    def is_sent(sender: int, receiver: int) -> bool:
        return event.root in (None, receiver if event.kind == "gather" else sender)

    me, members = event.rank, list(enumerate(event.group))
    gives = [event.size_of(event.piece_for(i)) if is_sent(me, to) else 0 for i, to in members]
    takes = [event.size_of(event.piece_from(i)) if is_sent(by, me) else 0 for i, by in members]
    given = data.view(torch.uint8)
    if event.kind not in ("scatter", "all_to_all"):  # each receiver gets the same
        given = given.repeat(sum(map(bool, gives)))
    taken = given.new_empty(sum(takes))
    work = gloo.alltoall_base(taken, given, takes, gives)
    return work, lambda: taken.view(data.dtype) if any(takes) else None


def _buffer(event: Event, size: int) -> Tensor:
    return torch.ops.aten.empty([size], dtype=event.dtype, device="cpu")


def _nothing() -> None:
    return None
