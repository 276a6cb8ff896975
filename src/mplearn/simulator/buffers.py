"""Notice when a rank uses values that a real backend does not guarantee.

There are two such: a buffer whose call has not been waited on, and the buffer of a `reduce` on any
rank but the root.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from mplearn.simulator.host_waits import LOOKS
from mplearn.simulator.labels import here
from mplearn.simulator.operations import TorchCall
from mplearn.simulator.regions import Region
from mplearn.torch_internals.function_modes import storage_of
from mplearn.torch_internals.observing import tensors_in
from mplearn.torch_internals.operators import after_this_node, write_count
from mplearn.tracing.events import Event
from mplearn.tracing.hazards import Hazard

RACE = "gloo and NCCL, where it is a race"

_OVERWRITES = {"zero_", "fill_", "copy_"}
_USES_ONLY_FORM = ("new", "grad", "type_as", "view_as", "expand_as", "reshape_as")
_STARTS_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class Buffers:
    """One rank's."""

    def __init__(self, report: Callable[[Hazard], None]) -> None:
        self._report = report
        # By the storage's id, which the buffers keep in use, and then by the event's index.
        self._in_flight: dict[int, dict[int, list[tuple[Event, Tensor]]]] = {}
        self._storages: dict[int, set[int]] = {}  # the other way round
        self._has_leftovers = False

    @property
    def need_watching(self) -> bool:
        return bool(self._in_flight) or self._has_leftovers

    def are_among(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether a torch function with these arguments could touch one that is being watched."""
        tensors = tensors_in([*args, *kwargs.values()]) if self._in_flight else ()
        return self._has_leftovers or any(id(storage_of(t)) in self._in_flight for t in tensors)

    def started(self, event: Event, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if event.kind == "broadcast":
            inputs, outputs = (inputs, []) if event.rank == event.root else ([], outputs)
        if event.by_torch:
            return
        self._check_in_flight([*inputs, *outputs])
        self._check_leftovers(inputs)
        if not event.blocking and outputs:
            for buffer in outputs:
                calls = self._in_flight.setdefault(id(storage_of(buffer)), {})
                calls.setdefault(event.index, []).append((event, buffer))
            self._storages[event.index] = {id(storage_of(buffer)) for buffer in outputs}
            after_this_node(self._check_in_flight)

    def delivered(self, event: Event, outputs: list[Tensor]) -> None:
        for key in self._storages.pop(event.index, ()):
            del self._in_flight[key][event.index]
            if not self._in_flight[key]:
                del self._in_flight[key]
        is_leftover = event.kind == "reduce" and event.rank != event.root and not event.by_torch
        self._has_leftovers |= is_leftover
        for tensor in outputs if self._has_leftovers else ():
            _mark(tensor, event if is_leftover else None)

    def run(self, op: TorchCall, call: Callable[[], Any]) -> Any:
        if op.name == "__setitem__":  # only the indexed part is written, and nothing of it is read
            _mark(op.args[0], None)
            op.tensors = op.tensors[1:]
        if op.function in _STARTS_BACKWARD:  # it reads its gradients first, and may wait later
            gradients = [
                op.kwargs.get(name) for name in ("gradient", "grad_tensors", "grad_outputs")
            ]
            self._check_in_flight(tensors_in(gradients))
            return call()
        if op.name == "untyped_storage" and op.by_serializer:
            self._check_in_flight(op.tensors)
        writes = [write_count(tensor) for tensor in op.tensors]
        result = call()
        if op.name.endswith("_like") or op.name.startswith(_USES_ONLY_FORM):
            return result
        made = [tensor for tensor in tensors_in(result) if not op.is_input(tensor)]
        written = [t for t, before in zip(op.tensors, writes) if write_count(t) != before]
        if made or written or op.name in LOOKS or op.name == "__setitem__":  # and not just a view
            self._check_in_flight(self._touched(op))
            self._follow_leftovers(op, [*made, *written])
        return result

    def _touched(self, op: TorchCall) -> list[Tensor]:
        if op.name == "__getitem__":  # a tensor as the index could miss a part that is in flight
            whole = op.tensors[0]
            if not any(buffer.numel() >= whole.numel() for _, buffer in self._flying_in(whole)):
                return op.tensors[1:]
        return op.tensors

    def _flying_in(self, tensor: Tensor) -> list[tuple[Event, Tensor]]:
        calls = self._in_flight.get(id(storage_of(tensor)), {})
        return [pair for pairs in calls.values() for pair in pairs if _overlap(tensor, pair[1])]

    def _check_in_flight(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self._in_flight else ():
            for event, _ in self._flying_in(tensor):
                message = f"The buffer of this {event.call} is used before its `wait()`.{_at()}"
                fix = "Keep the handle, and call `.wait()` on it before you use the buffer."
                self._report(Hazard.at(event, "used_before_wait", message, RACE, fix))

    def _follow_leftovers(self, op: TorchCall, results: list[Tensor]) -> None:
        """Computing with a leftover is harmless until someone looks at the outcome."""
        if not self._has_leftovers:
            return
        sources = op.tensors[1:] if op.name in _OVERWRITES else op.tensors
        if op.name in LOOKS:
            self._check_leftovers(sources)
        reduce = next(filter(None, map(_leftover_of, sources)), None)
        for tensor in results:
            _mark(tensor, reduce)

    def _check_leftovers(self, tensors: Iterable[Tensor]) -> None:
        for event in filter(None, map(_leftover_of, tensors if self._has_leftovers else ())):
            self._report(
                Hazard.at(
                    event,
                    "reduce_off_root",
                    f"Only rank {event.root} gets the result of this reduce, but another rank uses "
                    f"or returns its buffer afterwards.{_at()}",
                    "gloo, which leaves a partial sum there; NCCL leaves it unchanged",
                    "Use it on the root only, or call all_reduce.",
                )
            )


def _at() -> str:
    location = here()
    return f"\nIt is used at:\n  {location.with_source()}" if location else ""


def _leftover_of(tensor: Tensor) -> Event | None:
    return getattr(storage_of(tensor), "mplearn_leftover", None)


def _mark(tensor: Tensor, reduce: Event | None) -> None:
    """Marks are on whole storages. So a part is never marked, and writing to one clears the mark."""
    storage = storage_of(tensor)
    if storage is not None and (reduce is None or tensor.nbytes == storage.nbytes()):
        storage.mplearn_leftover = reduce


def _overlap(a: Tensor, b: Tensor) -> bool:
    storage = storage_of(a)
    return storage is not None and storage is storage_of(b) and Region.of(a).overlaps(Region.of(b))
