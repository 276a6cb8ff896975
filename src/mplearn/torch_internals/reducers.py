"""What DDP's reducer, which is C++, has in its buckets, and which gradients it still waits for."""

from __future__ import annotations

import contextlib
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mplearn.torch_internals.frames import variables
from mplearn.torch_internals.patching import patched

_MISSING = re.compile(r"Parameter indices which did not receive grad for rank \d+:([\d ]+)")


class ReducerView:
    """One DDP model's. The real one is locked during its collectives, so it cannot be asked then."""

    def __init__(self, ddp: Any, number: int) -> None:
        self.number = number  # among the DDP models of its group
        self.group_name: str = ddp.process_group.group_name
        trained = {
            name: parameter
            for name, parameter in ddp.module.named_parameters()
            if parameter.requires_grad and name not in ddp.parameters_to_ignore
        }
        self._ddp = weakref.ref(ddp)
        self.names = {id(parameter): name for name, parameter in trained.items()}
        self._parameters = [(name, p.dtype, p.numel()) for name, p in trained.items()]
        self._unplaced = self._parameters[::-1]  # in the order of the buckets
        self._new_order: Tensor | None = None
        self._buckets: dict[tuple[int, int], list[str]] = {}

    def note_rebuilding(self, broadcast: Tensor) -> None:
        """The first broadcast has the parameters' indices in their new order, and one more number."""
        if broadcast.numel() == len(self._parameters) + 1 and self._new_order is None:
            self._new_order = broadcast

    def names_in(self, bucket: Tensor) -> list[str]:
        """Buckets are reduced in order, so a new one holds the next parameters that fill it."""
        if (order := self._new_order) is not None:
            self._new_order, self._unplaced, self._buckets = None, [], {}
            self._unplaced = [self._parameters[index] for index in order.tolist()[:-1]]
        key = bucket._cdata, bucket.numel()
        if key not in self._buckets:
            names, size = [], 0
            for name, dtype, numel in self._unplaced:
                if dtype == bucket.dtype and size < bucket.numel():
                    names.append(name)
                    size += numel
            placed = set(names)
            self._unplaced = [each for each in self._unplaced if each[0] not in placed]
            if size != bucket.numel() or getattr(
                self._ddp(), "skip_all_reduce_unused_params", False
            ):
                return []
            self._buckets[key] = names
        return self._buckets[key]

    def named_in(self, error: BaseException) -> list[str]:
        """The parameters that torch's error about an unfinished reduction gives only by index."""
        found = _MISSING.search(str(error))
        indices = set(map(int, found[1].split())) if found else ()
        return [name for index, (name, _, _) in enumerate(self._parameters) if index in indices]

    def without_gradient(self) -> list[str]:
        """Those that the last backward pass left out. Not to be asked while the reducer runs."""
        try:
            if reducer := getattr(self._ddp(), "reducer", None):
                reducer._check_reducer_finalized()
        except RuntimeError as error:
            return self.named_in(error)
        return []


class _ReducerViews(threading.local):  # a rank has a thread to itself
    def __init__(self) -> None:
        self._by_ddp: weakref.WeakKeyDictionary[Any, ReducerView] = weakref.WeakKeyDictionary()
        self._made: Counter[str] = Counter()

    def of(self, ddp: Any) -> ReducerView:
        if ddp not in self._by_ddp:
            self._made[group := ddp.process_group.group_name] += 1
            self._by_ddp[ddp] = ReducerView(ddp, self._made[group])
        return self._by_ddp[ddp]

    def holding(self, parameter: Tensor | None, group_name: str) -> ReducerView | None:
        """With no parameter, the group's only one."""
        found = [each for each in self._by_ddp.values() if each.group_name == group_name]
        if parameter is not None:
            found = [each for each in found if id(parameter) in each.names][-1:]
        return found[0] if len(found) == 1 else None

    def without_gradient(self) -> tuple[str, ...]:
        if not self._by_ddp:
            return ()
        return tuple(name for each in self._by_ddp.values() for name in each.without_gradient())


reducers = _ReducerViews()


def unused_parameters(error: BaseException, frames: Sequence[FrameType]) -> list[str]:
    """For torch's error about an unfinished reduction, and the frames of its traceback."""
    for frame in frames:
        if isinstance(ddp := variables(frame).get("self"), DistributedDataParallel):
            return reducers.of(ddp).named_in(error)
    return []


def after_ddp_forward(note: Callable[[bool], None]) -> contextlib.AbstractContextManager[None]:
    """For each one that builds a graph, tell `note` whether its backward pass will all-reduce."""
    real = DistributedDataParallel._post_forward

    def post_forward(ddp: DistributedDataParallel, output: Any) -> Any:
        if torch.is_grad_enabled():
            note(ddp.require_backward_grad_sync)
        return real(ddp, output)

    return patched(DistributedDataParallel, "_post_forward", post_forward)
