"""What a rank's process and its owner tell each other, besides failures and new groups."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mplearn.performance.usage import Usage
from mplearn.simulator.network import Leftovers
from mplearn.tracing import Event, Hazard
from mplearn.tracing.locations import Location

# From the owner.
WHERE = "where"
FINISH = "finish"
JOINED = "joined"  # the ranks that the script spawned have all returned
# From a rank.
STARTED = "started"  # its group is ready, so the run's time limits can begin
JOINING = "joining"  # it calls `init_process_group`, so it is a rank and will not spawn them
IMPORTING = "importing"  # which is no stall, however long it takes


class PackedTensor(NamedTuple):
    """Its bytes. torch would send a tensor through shared memory, which is slow for a small one."""

    data: bytearray | None  # None for a meta tensor
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> PackedTensor:
        if tensor.is_meta:
            return cls(None, tensor.dtype, tuple(tensor.shape))
        data = bytearray(tensor.nbytes)
        if data:
            torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
        return cls(data, tensor.dtype, tuple(tensor.shape))

    def open(self) -> Tensor:
        if self.data:
            return torch.frombuffer(self.data, dtype=self.dtype).view(self.shape)
        device = "meta" if self.data is None else "cpu"
        return torch.ops.aten.empty(self.shape, dtype=self.dtype, device=device)


class Posted(NamedTuple):
    """A rank is about to make this call."""

    event: Event
    payload: tuple[PackedTensor, ...] = ()  # if the owner moves the data
    is_alone: bool = True  # no other thread of the rank can go on while this call blocks


class Matched(NamedTuple):
    """The owner's answer to a call that it carries out."""

    call: int  # the event's index
    result: PackedTensor | None
    source: int


class Blocked(NamedTuple):
    """The rank can do nothing until this call is matched."""

    call: int
    answers: int  # how many `Matched` it had got by then. A later one may have let it go on


class Position(NamedTuple):
    """The answer to WHERE."""

    stack: tuple[Location, ...]
    in_communication: bool


class Prompt(NamedTuple):
    """The rank calls `input`. The `Reply` has the line, or None at the end of the input."""

    text: str


class Reply(NamedTuple):
    value: Any


class Spawn(NamedTuple):
    """The script starts its own ranks. The `Reply` has their process ids."""

    programs: list[bytes]  # a `PickledCall`'s data for each


class Returned(NamedTuple):
    result: bytes
    hazards: list[Hazard]
    leftovers: Leftovers
    usage: Usage | None
