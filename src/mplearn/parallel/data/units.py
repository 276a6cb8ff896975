"""ZeRO-3: a module's parameters are whole only while it runs, forward or backward."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from ..modules import ParallelModule
from .buckets import Bucket


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of an `nn.ModuleList` or `nn.Sequential` that have a `forward`."""
    if isinstance(module, ParallelModule) and module.reads_all_parameters:
        yield module
        return
    for child in module.children():
        is_listed = isinstance(module, nn.ModuleList | nn.Sequential)
        if is_listed and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from layers_of(child)


class Units:
    """At most two are whole at once: the one that is running, and the next, which is on its way."""

    def __init__(self, buckets: Mapping[nn.Module, Sequence[Bucket]]) -> None:
        self._buckets = list(buckets.values())
        self._whole: set[int] = set()
        self._tracker = ModuleTracker()
        self._inputs: dict[int, set[tuple[int, int]]] = {}  # each unit's, as `_identity` gives them
        for index, module in enumerate(buckets):
            # Before any other hook: that of `weight_norm`, for one, reads the parameters.
            before = functools.partial(self._before_forward, index)
            module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            module.register_forward_hook(functools.partial(self._after_forward, index))

    def release(self, keep: Sequence[int] = ()) -> None:
        for index in sorted(self._whole.difference(keep)):
            for bucket in self._buckets[index]:
                bucket.release()
        self._whole.intersection_update(keep)

    def _use(self, index: int, following: int) -> None:
        wanted = [i for i in (index, following) if 0 <= i < len(self._buckets)]
        self.release(keep=wanted)
        for i in wanted:
            for bucket in self._buckets[i]:
                bucket.start_gathering()
        self._whole.update(wanted)
        for bucket in self._buckets[index]:
            bucket.finish_gathering()

    def _before_forward(self, index: int, _module: nn.Module, *arguments: Any) -> None:
        self._inputs[index] = {*map(_identity, _in_the_graph(arguments))}
        self._use(index, index - 1 if self._tracker.is_bw else index + 1)  # it may be recomputing

    def _after_forward(self, index: int, _module: nn.Module, _inputs: Any, output: Any) -> None:
        """The output's gradient arrives just before the module's own backward."""
        for tensor in _in_the_graph(output):
            # An input that was only passed on gets its gradient during an earlier unit's backward.
            if _identity(tensor) not in self._inputs[index]:
                tensor.register_hook(lambda _: self._use(index, index - 1))
        if not self._tracker.is_bw:  # the last too: memory peaks between it and its backward
            self.release(keep=[index + 1])


def _in_the_graph(value: Any) -> Iterator[Tensor]:
    for tensor in _tensors_in(value):
        # If it is a view and is then changed in place, only its base's hook survives.
        for each in (tensor, tensor._base):
            if each is not None and each.grad_fn is not None:
                yield each


def _identity(tensor: Tensor) -> tuple[int, int]:
    """A change in place makes it another."""
    return id(tensor), tensor._version


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif hasattr(value, "__dataclass_fields__"):
        yield from _tensors_in(vars(value))
