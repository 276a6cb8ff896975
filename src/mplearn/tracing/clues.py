"""Collect what is known about a call besides its arguments, for telling it from other calls."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from torch import Tensor

from mplearn.torch_internals.frames import function_modes_off, variables
from mplearn.torch_internals.graphs import next_node_number, node_number, running_node
from mplearn.torch_internals.operators import Request, in_backward
from mplearn.torch_internals.purposes import (
    CHECKPOINT,
    ENGINE,
    FUNCTIONS,
    JOIN,
    Purpose,
    TorchPurposes,
    may_tell,
)
from mplearn.torch_internals.reducers import reducers
from mplearn.tracing.contents import Contents, first_values
from mplearn.tracing.events import FunctionCall, PassCounts
from mplearn.tracing.locations import Location, owner_of

_KEPT_FUNCTIONS = 2048

_file_of = operator.attrgetter("f_code.co_filename")


class Clues(NamedTuple):
    purpose: Purpose | None
    function: FunctionCall | None
    may_be_zeros: bool
    passes: PassCounts | None


class _Depths(NamedTuple):
    """Where things are in a stack. It depends only on the stack's files, so it can be cached."""

    own: list[int]  # the program's frames
    telling: list[int]  # those that may say why torch makes the call
    function: int | None  # the innermost `apply` of an autograd function, outside backward
    in_checkpoint: bool
    in_join: bool


@functools.lru_cache(maxsize=1024)
def _depths(files: tuple[str, ...], is_backward: bool) -> _Depths:
    own = [depth for depth, file in enumerate(files) if owner_of(file) == "user"]
    inner = files[: own[0] + 1] if own else files
    telling = [depth for depth, file in enumerate(inner) if may_tell(file) or depth in own]
    function = files.index(FUNCTIONS) if FUNCTIONS in files and not is_backward else None
    this_pass = files[: files.index(ENGINE) if is_backward and ENGINE in files else function]
    return _Depths(own, telling, function, CHECKPOINT in this_pass, JOIN in files)


class ClueFinder:
    """For one rank."""

    def __init__(self) -> None:
        self._purposes, self._contents = TorchPurposes(), Contents()
        self._turns: Counter[str] = Counter()  # each group's collectives
        self._functions: dict[tuple[str, int], FunctionCall] = {}  # by group and autograd node

    def of(
        self, request: Request, frames: list[FrameType], stack: Sequence[Location], is_native: bool
    ) -> Clues:
        is_backward = in_backward()
        depths = _depths(tuple(map(_file_of, frames)), is_backward)
        with function_modes_off():
            purpose = self._purposes.of(request, [frames[d] for d in depths.telling], is_native)
            passes = None if is_backward else _unfinished_reductions(purpose)
            if request.kind in ("send", "recv"):
                return Clues(purpose, None, False, passes)
            if not purpose and is_backward and depths.in_checkpoint:
                purpose = Purpose("recomputed")
            may_be_zeros = False
            if Contents.is_on and request.inputs:
                if not purpose and request.op and not is_native:
                    purpose = self._contents.gradient(request.inputs[0])
                if not purpose and request.root is None:
                    may_be_zeros = set(first_values(request.inputs[0])) == {0}
                if not is_backward and (not purpose or purpose.occasion == "full_tensor"):
                    entry = self._contents.entry([frames[d] for d in depths.own], stack)
                    if entry:
                        purpose = entry._replace(occasion=purpose.occasion if purpose else "")
            function = self._function(request.group.group_name, frames, depths, is_backward)
        if depths.in_join and any(map(_is_joined, frames)):
            purpose = (purpose or Purpose(""))._replace(occasion="joined")
        return Clues(purpose, function, may_be_zeros, passes)

    def _function(
        self, group: str, frames: list[FrameType], depths: _Depths, is_backward: bool
    ) -> FunctionCall | None:
        self._turns[group] += 1
        if depths.in_checkpoint:
            return None
        if is_backward:
            node = running_node() if self._functions else None
            return self._functions.get((group, node_number(node))) if node else None
        if depths.function is None:
            return None
        caller = next((frames[d] for d in depths.own if d > depths.function), None)
        key = group, next_node_number() - 1  # a function's node is made just before its forward
        if caller and key not in self._functions:
            inputs = variables(frames[depths.function]).get("args", ())
            self._functions[key] = FunctionCall(
                Location(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name),
                self._turns[group],
                any(isinstance(each, Tensor) and each.requires_grad for each in inputs),
            )
            if len(self._functions) > _KEPT_FUNCTIONS:
                del self._functions[next(iter(self._functions))]
        return self._functions.get(key)


def _unfinished_reductions(purpose: Purpose | None) -> PassCounts | None:
    if purpose and purpose.role.startswith(("ddp", "join")):  # the reducer may be locked
        return None
    return PassCounts(without_gradient=names) if (names := reducers.without_gradient()) else None


def _is_joined(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__exit__" and frame.f_code.co_filename == JOIN
