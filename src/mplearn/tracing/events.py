"""The record of a run's communication."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from mplearn.torch_internals.purposes import Purpose
from mplearn.tracing.locations import UNKNOWN, Location
from mplearn.tracing.memory_order import Strides
from mplearn.wording import format_bytes, format_group, format_tensor, table

Shape = tuple[int, ...]
GroupKey = tuple[str, tuple[int, ...]]

_SHOWN_EVENTS = 40


class FunctionCall(NamedTuple):
    """One `apply` of an autograd function that communicates in its forward pass."""

    location: Location
    turn: int  # equal on the ranks whose forward calls met
    requires_grad: bool


class PassCounts(NamedTuple):
    """A rank's, so far."""

    forward: int = 0  # through DDP
    no_sync: int = 0
    backward: int = 0
    without_gradient: tuple[str, ...] = ()  # the parameters that DDP still waits for


@dataclass(frozen=True, slots=True)
class Event:
    """One communication call by one rank. Every rank number here is a global rank."""

    rank: int
    index: int  # its place among this rank's events
    kind: str  # "all_reduce", "all_gather", "send", ...
    call: str  # the function as the program spelled it: "isend", "all_gather_object", ...
    group: tuple[int, ...]
    group_name: str = field(repr=False)
    stack: tuple[Location, ...] = field(repr=False)  # the program's own lines, innermost first
    shape: Shape = ()  # of what the rank puts in; for recv and scatter, of what it gets
    dtype: torch.dtype | None = None
    phase: str = "forward"  # "backward" while autograd runs
    op: str | None = None
    root: int | None = None
    peer: int | None = None
    tag: int = 0
    blocking: bool = True
    batch: int | None = None  # shared by the transfers of one `batch_isend_irecv`
    by_torch: bool = field(default=False, repr=False)  # made by DDP, DTensor and the like
    # The shard for each member and the shard from each member. One shape stands for all alike.
    gives: tuple[Shape, ...] = field(default=(), repr=False)
    takes: tuple[Shape, ...] = field(default=(), repr=False)
    _continues: bool = field(default=False, repr=False)  # a later tensor of one coalesced call
    # "gloo" or "nccl", as the group asked for this call's device, and whether the group is bound to
    # a GPU with `device_id=`. One program's traces are equal on all backends, so neither is compared.
    backend: str | None = field(default=None, repr=False, compare=False)
    bound: bool = field(default=False, repr=False, compare=False)
    _strides: Strides | None = field(default=None, repr=False, compare=False)  # unless contiguous
    _library_line: Location = field(default=UNKNOWN, repr=False, compare=False)  # if no `stack`
    purpose: Purpose | None = field(default=None, repr=False, compare=False)  # what it carries
    _function: FunctionCall | None = field(default=None, repr=False, compare=False)  # either pass
    _may_be_zeros: bool = field(default=False, repr=False, compare=False)
    _passes: PassCounts | None = field(
        default=None, repr=False, compare=False
    )  # up to the next call

    @property
    def location(self) -> Location:
        return self.stack[0] if self.stack else self._library_line

    @property
    def role(self) -> str:
        return self.purpose.role if self.purpose else ""

    @property
    def occasion(self) -> str:
        return self.purpose.occasion if self.purpose else ""

    @property
    def bytes(self) -> int:
        """The size of the tensor that `shape` describes."""
        return self.size_of(self.shape)

    @property
    def sent_bytes(self) -> float:
        """What this rank puts on the wire for this call, if collectives run as rings."""
        return sum(_bytes_by_receiver(self).values())

    @property
    def is_transfer(self) -> bool:
        return self.kind in ("send", "recv")

    @property
    def group_key(self) -> GroupKey:
        return self.group_name, self.group

    def size_of(self, shape: Shape) -> int:
        return math.prod(shape) * self.dtype.itemsize if self.dtype else 0

    def piece_for(self, member: int) -> Shape:
        return self.gives[member if len(self.gives) > 1 else 0]

    def piece_from(self, member: int) -> Shape:
        return self.takes[member if len(self.takes) > 1 else 0]

    def describe(self) -> str:
        """The call and its partners: "isend to rank 2", "all_reduce on ranks 0-3"."""
        if not self.is_transfer:
            root = "" if self.root is None else f" (root {self.root})"
            return f"{self.call}{root} on {format_group(self.group, self.group_name)}"
        direction = "to" if self.kind == "send" else "from"
        peer = "any rank" if self.peer is None else f"rank {self.peer}"
        call = self.call if self.batch is None else f"batched {self.kind}"
        tag = f" (tag {self.tag})" if self.tag else ""
        group = "" if self.group_name == "0" else f" on {format_group(self.group, self.group_name)}"
        return f"{call} {direction} {peer}{tag}{group}"


class Trace(tuple[tuple[Event, ...], ...]):
    """Each rank's events, in the order in which it made them: `trace[rank][0].kind`."""

    def __new__(cls, events_by_rank: Iterable[Iterable[Event]] = ()) -> Trace:
        return super().__new__(cls, (tuple(events) for events in events_by_rank))

    def select(self, *, kind: str | None = None, phase: str | None = None) -> Trace:
        """Only the events of one kind, or of "forward" or "backward"."""
        return Trace(
            (
                event
                for event in events
                if kind in (None, event.kind) and phase in (None, event.phase)
            )
            for events in self
        )

    def sent_bytes(self) -> list[float]:
        """What each rank puts on the wire, if collectives run as rings."""
        return [sum(event.sent_bytes for event in events) for events in self]

    def traffic(self) -> list[list[float]]:
        """`traffic()[a][b]` is the bytes from rank a to rank b, if collectives run as rings."""
        matrix = [[0.0] * len(self) for _ in self]
        for sender, events in enumerate(self):
            for event in events:
                for receiver, size in _bytes_by_receiver(event).items():
                    matrix[sender][receiver] += size
        return matrix

    def __repr__(self) -> str:
        events = [event for events in self for event in events]
        if not events:
            return "No communication."
        rows = [("rank", "phase", "call", "tensor", "sent", "line")]
        rows += [
            (
                str(event.rank),
                event.phase,
                event.describe(),
                format_tensor(event.shape, event.dtype),
                format_bytes(event.sent_bytes),
                str(event.location),
            )
            for event in events[:_SHOWN_EVENTS]
        ]
        left_out = len(events) - _SHOWN_EVENTS
        return table(rows, indent="") + (f"\n... and {left_out} more" if left_out > 0 else "")


def _bytes_by_receiver(event: Event) -> dict[int, float]:
    """The bytes that `event`'s rank sends, by receiving global rank, in the textbook algorithms.

    All-reduce, all-gather and reduce-scatter go round a ring of the group's members; broadcast and
    reduce pass along the same ring once. The rest go directly. A real backend may choose otherwise.
    """
    group, n = event.group, len(event.group)
    me = group.index(event.rank)
    after = (me + 1) % n
    if n == 1:
        return {}

    def all_shards(shapes: tuple[Shape, ...]) -> int:
        return sum(map(event.size_of, shapes)) * (n if len(shapes) == 1 else 1)

    match event.kind:
        case "all_reduce":
            return {group[after]: 2 * (n - 1) * event.bytes / n}
        case "all_gather":  # passes on every shard but the next rank's own
            return {group[after]: all_shards(event.takes) - event.size_of(event.piece_from(after))}
        case "reduce_scatter":  # passes on every shard but the one that it keeps
            return {group[after]: all_shards(event.gives) - event.size_of(event.piece_for(me))}
        case "broadcast" if group[after] != event.root:
            return {group[after]: event.bytes}
        case "reduce" if event.rank != event.root:
            return {group[after]: event.bytes}
        case "gather" if event.root is not None and event.rank != event.root:
            return {event.root: event.bytes}
        case "scatter" | "all_to_all" if event.gives:
            return {group[to]: event.size_of(event.piece_for(to)) for to in range(n) if to != me}
        case "send" if event.peer is not None and event.peer != event.rank:
            return {event.peer: event.bytes}
    return {}
