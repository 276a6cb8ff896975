"""What each kind of call computes: from every member's inputs to every member's outputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mplearn.tracing.events import Event

_COMBINE: dict[str | None, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "premul_sum": torch.add,  # of terms that are `scaled` already
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def scaled(inputs: list[Tensor], factor: float | Tensor | None) -> list[Tensor]:
    """What a rank contributes. With PREMUL_SUM, each rank multiplies by a factor of its own."""
    if isinstance(factor, Tensor):
        factor = factor.reshape(())
    return inputs if factor is None else [tensor * factor for tensor in inputs]


def results(events: Sequence[Event], inputs: Sequence[list[Tensor]]) -> list[Tensor | None]:
    """For each member, the values that fill its output buffers, flat and one after another."""
    if events[0].kind in ("barrier", "new_group"):
        return [None for _ in events]
    if any(tensor.is_meta for tensors in inputs for tensor in tensors):
        return _results_on_meta(events, inputs)
    return _results(events, inputs)


def _results_on_meta(
    events: Sequence[Event], inputs: Sequence[list[Tensor]]
) -> list[Tensor | None]:
    """If one member sends no values, nobody gets any. `fill` then needs no shapes."""
    first = events[0]
    nothing = torch.empty(0, dtype=first.dtype, device="meta")
    if first.kind == "send":
        return [None, nothing]
    if first.kind == "broadcast":
        return [None if event.rank == first.root else nothing for event in events]
    is_for_root = first.kind in ("reduce", "gather")
    return [None if is_for_root and event.rank != first.root else nothing for event in events]


def _results(events: Sequence[Event], inputs: Sequence[list[Tensor]]) -> list[Tensor | None]:
    first, members = events[0], range(len(events))
    if first.kind == "send":
        return [None, joined(inputs[0])]
    root = 0 if first.root is None else first.group.index(first.root)
    match first.kind:
        case "broadcast":
            return [None if member == root else joined(inputs[root]) for member in members]
        case "scatter":
            return list(cut(events[root], joined(inputs[root])))
        case "all_to_all":
            pieces = [cut(event, joined(tensors)) for event, tensors in zip(events, inputs)]
            return [torch.cat(received) for received in zip(*pieces)]
        case "all_gather" | "gather":
            whole = joined([tensors[0] for tensors in inputs])
        case _:
            whole = _reduce(first.op, [joined(tensors) for tensors in inputs])
    if first.kind == "reduce_scatter":
        return list(cut(first, whole))
    return [whole if first.root is None or member == root else None for member in members]


def fill(buffers: Sequence[Tensor], values: Tensor) -> None:
    if values.is_meta and all(buffer.is_meta for buffer in buffers):
        return
    pieces = values.split([buffer.numel() for buffer in buffers]) if len(buffers) > 1 else [values]
    for buffer, piece in zip(buffers, pieces):
        # Through `.data`, since a real backend writes behind autograd's back too.
        buffer.data.copy_(piece.view(buffer.shape))


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0].view(-1) if len(tensors) == 1 else torch.cat([t.view(-1) for t in tensors])


def cut(event: Event, values: Tensor) -> Sequence[Tensor]:
    return values.split([math.prod(event.piece_for(to)) for to in range(len(event.group))])


def _reduce(op: str | None, terms: list[Tensor]) -> Tensor:
    dtype = terms[0].dtype
    if dtype.is_floating_point and dtype.itemsize == 1:  # a CPU cannot add 8-bit floats
        return _reduce(op, [term.float() for term in terms]).to(dtype)
    total = functools.reduce(_COMBINE[op], terms)
    return average(total, len(terms)) if op == "avg" else total


def average(total: Tensor, terms: int) -> Tensor:
    return total.div(terms, rounding_mode=None if total.is_floating_point() else "trunc")
