"""Name what the program's own calls carry: a parameter's gradient, or a dict's entry."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from mplearn.torch_internals.frames import no_dispatch, variables
from mplearn.torch_internals.graphs import running_node
from mplearn.torch_internals.module_names import family_of, listed, listed_parameters, models_noted
from mplearn.torch_internals.patching import patched
from mplearn.torch_internals.purposes import Purpose
from mplearn.tracing.locations import Location
from mplearn.tracing.source import DictUse, dict_use

_HELPERS = 3  # how many calls deep in a loop over a dict the collective may be
_READ_VALUES = 8


class Contents:
    """For one rank. It reads values, which would make a real GPU wait, so only a watch turns it on."""

    is_on = False

    def __init__(self) -> None:
        self._version = 0
        self._by_size: dict[int, list[tuple[weakref.ref[nn.Parameter], str, int]]] = {}
        self._uses: dict[Location, DictUse | bool] = {}

    def gradient(self, tensor: Tensor) -> Purpose | None:
        if self._version != listed.version:
            self._version, self._by_size = listed.version, defaultdict(list)
            for each, name, family in listed_parameters():
                if type(each) is nn.Parameter:
                    self._by_size[each.numel()].append((weakref.ref(each), name, family))
        candidates = self._by_size.get(tensor.numel())
        if not candidates or not _has_values(tensor):
            return None
        in_hook_of: Any = getattr(running_node(), "variable", None)
        address = tensor.data_ptr()
        found = None
        for reference, name, family in candidates:
            if (parameter := reference()) is None:
                continue
            grad = parameter.grad
            if grad is tensor or (
                grad is not None and _has_values(grad) and grad.data_ptr() == address
            ):
                return Purpose("gradient", [name], "", family, values=first_values(parameter))
            if parameter is in_hook_of and parameter.shape == tensor.shape and grad is None:
                found = Purpose("gradient", [name], "", family, values=first_values(parameter))
        return found

    def entry(self, frames: Sequence[FrameType], stack: Sequence[Location]) -> Purpose | None:
        """`frames` are the program's own, and `stack` has their lines."""
        for frame, location in zip(frames[:_HELPERS], stack):
            if location not in self._uses:
                self._uses[location] = dict_use(location)
            if use := self._uses[location]:
                return None if use is True else _entry(use, frame)
        return None


@contextlib.contextmanager
def contents_named() -> Iterator[None]:
    with patched(Contents, "is_on", True), models_noted():
        yield


def _has_values(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
    )


def first_values(tensor: Tensor) -> tuple[float, ...]:
    try:
        if _has_values(tensor) and tensor.is_contiguous():
            with no_dispatch():
                return tuple(tensor.as_strided([min(tensor.numel(), _READ_VALUES)], [1]).tolist())
    except RuntimeError:  # a sharded parameter's memory has been freed
        pass
    return ()


def _entry(use: DictUse, frame: FrameType) -> Purpose | None:
    local = variables(frame)
    if frame.f_code.co_name.endswith("comp>") and frame.f_back:  # it has a frame of its own
        local = variables(frame.f_back) | local
    if not use.path:
        key = local.get(use.variable or "")
        return Purpose("entry", [key]) if type(key) is str else None
    entries: Any = local.get(use.path[0], frame.f_globals.get(use.path[0]))
    for name in use.path[1:]:
        entries = inspect.getattr_static(entries, name, None)  # which runs none of the program
    if isinstance(entries, nn.ModuleDict | nn.ParameterDict):
        entries = entries._modules or entries._parameters
    if not isinstance(entries, dict) or not all(type(key) is str for key in entries):
        return None
    if use.variable is None:
        return Purpose("entries", list(entries), family=family_of(entries))
    current = local.get(use.variable)
    if use.method == "values":
        keys = [key for key, value in entries.items() if value is current]
    else:
        keys = [current] if type(current) is str and current in entries else []
    return Purpose("entry", keys) if len(keys) == 1 else None
