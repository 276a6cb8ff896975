"""Follow the order of a set through the program, to where the ranks need the same order.

`rewriting.py` puts calls of these functions into the program. They change no value.
"""

from __future__ import annotations

import enum
import itertools
import os
import pathlib
import sys
import threading
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from mplearn.torch_internals.stand_ins import compile_as
from mplearn.tracing.events import Event
from mplearn.tracing.locations import Location, walk
from mplearn.tracing.watches import Sighting
from mplearn.watching.taps import current_rank

_KEPT_MARKS, _KEPT_FILLS, _SMALL_SET = 256, 64, 256
_SETS = (set, frozenset)


@dataclass(eq=False)
class Order:
    """Of one set, at the line that first walks through it."""

    location: Location
    contents: object  # equal on the ranks that have the same set
    hashed_by: str  # "seed" or "address"
    is_sent: bool = False  # the ranks tell one another, so they can agree on it


@dataclass(frozen=True)
class OrderUsed(Sighting):
    use: str  # "loop", "buffer", "part", "owner", "state", or a class that pairs items up
    location: Location
    source: Location
    contents: object
    hashed_by: str
    call: str = ""
    partners: tuple[int, ...] | None = None  # None for all
    start: int = 0  # of a part


@dataclass(eq=False)
class _SetLoop:
    order: Order
    frame: int  # its id
    turn: int = 0
    item: Any = None
    trains: bool = False  # then the set holds data, and the calls are the same in each turn
    callers: dict[int | None, int] = field(default_factory=dict)  # each module's first turn
    second_call: Event | None = None
    # For each container: itself, its first turn, its size then, and whether it was filled again.
    filled: dict[int, list[Any]] = field(default_factory=dict)


class _ThreadOrders(threading.local):
    def __init__(self) -> None:
        self.noted: list[Order] = []
        self.loops: list[_SetLoop] = []
        self.told: set[tuple[str, Location]] = set()


_thread = _ThreadOrders()
_marks: dict[int, tuple[Any, Order]] = {}  # by the id of each value that has a set's order


def forget_all() -> None:
    _marks.clear()


def _here(depth: int) -> Location:
    frame = sys._getframe(depth + 1)
    return Location(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def seed_is_fixed() -> bool:
    return os.environ.get("PYTHONHASHSEED", "").isdigit()


def _hashed_by(values: Iterable[Any]) -> str | None:
    """What makes each process hash these differently, if anything does."""
    for value in itertools.islice(values, 8):
        if isinstance(value, tuple | frozenset):
            if inner := _hashed_by(value):
                return inner
        elif isinstance(value, str | bytes | pathlib.PurePath | enum.Enum):
            return None if isinstance(value, int) else "seed"
        elif value is not None and type(value).__hash__ in (object.__hash__, Tensor.__hash__):
            return "address"
    return None


def _order_of(value: Any) -> Order | None:
    if not isinstance(value, _SETS):
        mark = _marks.get(id(value))
        return mark[1] if mark and not mark[1].is_sent else None
    if len(value) < 2 or not (hashed_by := _hashed_by(value)):
        return None
    names = value if len(value) <= _SMALL_SET else ()  # a loop may ask a large set for one item
    first = min((each for each in names if isinstance(each, str)), default="")
    return Order(_here(2), (len(value), first), hashed_by)


def _within(value: Any, depth: int = 3) -> Iterator[Any]:
    """The value, a model's modules, or what is in a few small containers."""
    yield value
    if isinstance(value, nn.Module):
        yield from value.modules()
    elif depth and type(value) in (list, tuple, dict):
        items = itertools.chain(*value.items()) if type(value) is dict else value
        for each in itertools.islice(items, 64):
            yield from _within(each, depth - 1) if not isinstance(each, nn.Module) else ()


def _mark(value: Any, order: Order) -> None:
    if isinstance(value, _SETS) or (_size(value) or 2) < 2:
        return
    _marks[id(value)] = value, order
    for group in value.param_groups if isinstance(value, Optimizer) else ():
        _mark(group["params"], order)
    if len(_marks) > _KEPT_MARKS:
        _marks.pop(next(iter(_marks)), None)


def _let_go() -> None:
    """Of the values that the program has dropped. A list cannot be referred to weakly."""
    for key, mark in list(_marks.items()):
        if sys.getrefcount(mark[0]) <= 2:
            _marks.pop(key, None)


def _size(value: Any) -> int | None:
    if isinstance(value, nn.Module):
        return len(value._modules) + len(value._parameters)
    return len(value) if isinstance(value, list | tuple | dict) or _is_a_view(value) else None


def _is_a_view(value: Any) -> bool:
    return isinstance(value, Sized) and type(value).__module__ in ("builtins", "collections")


def _tell(use: str, order: Order, location: Location, **more: Any) -> None:
    if order.is_sent or (use, location) in _thread.told or not (rank := current_rank()):
        return
    _thread.told.add((use, location))
    is_forked = not hasattr(sys.modules["__main__"], "__file__")  # so it has its parent's hashes
    if not (rank.is_spawned and (is_forked or (order.hashed_by == "seed" and seed_is_fixed()))):
        facts = order.location, order.contents, order.hashed_by
        rank.tell(OrderUsed(rank.number, use, location, *facts, **more))


# How an order passes from one value to the next: `end(begin(), list(note(names)))`.


def begin() -> int:
    return len(_thread.noted)


def note(value: Any) -> Any:
    if (_marks or isinstance(value, _SETS)) and (order := _order_of(value)):
        _thread.noted.append(order)
    return value


def note_within(value: Any) -> Any:
    for each in _within(value) if _marks else ():
        if order := _order_of(each):
            _thread.noted.append(order)
            break
    return value


def note_hashed(value: Any, by_address: bool) -> Any:
    if hashed_by := "address" if by_address else _hashed_by([value]):
        _thread.noted.append(Order(_here(1), None, hashed_by))
    return value


def end(start: int, value: Any) -> Any:
    noted = _thread.noted
    if _marks:
        _let_go()
    if len(noted) > start:
        order, noted[start:] = noted[start], []
        if not isinstance(value, int) or value.bit_length() > 16:  # all code shares the small ones
            _mark(value, order)
    return value


def forget(value: Any) -> Any:
    _marks.pop(id(value), None)
    return value


def sent(value: Any) -> Any:
    for each in _within(value) if _marks or _thread.loops else ():
        if mark := _marks.get(id(each)):
            mark[1].is_sent = True
        for loop in _thread.loops:
            if isinstance(each, str) and any(each is part for part in _within(loop.item, 1)):
                loop.order.is_sent = True
    return value


# Loops.


def each(items: Any) -> Any:
    order = _order_of(items) if _marks or isinstance(items, _SETS) else None
    return items if order is None else _walk(items, order)


def _walk(items: Any, order: Order) -> Iterator[Any]:
    loop, loops = _SetLoop(order, id(sys._getframe(1))), _thread.loops
    loops.append(loop)
    try:
        for loop.turn, loop.item in enumerate(items):
            yield loop.item
    finally:
        loops.remove(loop)
        for container, _, size, is_refilled in loop.filled.values():
            if is_refilled and (size is None or (_size(container) or 0) >= size + 2):
                _mark(container, order)
        if (event := loop.second_call) and not loop.trains:
            _tell("loop", order, event.location, call=event.call, partners=event.group)


def fills(container: Any, by_position: bool = False) -> Any:
    for loop in _thread.loops:
        if record := loop.filled.get(id(container)):
            record[3] = record[1] != loop.turn
        elif len(loop.filled) < _KEPT_FILLS and (by_position or _size(container) is not None):
            size = None if by_position else _size(container)
            loop.filled[id(container)] = [container, loop.turn, size, False]
    return container


def trains(loss: Any) -> Any:
    for loop in _thread.loops:
        loop.trains = True
    return loss


# Where the ranks need the same order.


def communicates(event: Event, inputs: list[Tensor]) -> None:
    for tensor in inputs if _marks else ():
        # Integers that are only passed on may name the items, so that the ranks can agree.
        if (event.op or tensor.is_floating_point()) and (order := _order_of(tensor)):
            _tell("buffer", order, event.location, call=event.call, partners=event.group)
    if not _thread.loops or event.kind == "barrier" or len(event.group) == 1:
        return
    frames = walk(sys._getframe())
    places = [*map(id, frames)]
    for loop in _thread.loops:
        if loop.frame in places:  # otherwise it is in a generator, which has yielded
            loop.trains |= event.phase == "backward"
            module = _outermost_module(frames[: places.index(loop.frame)])
            earlier = {caller for caller, turn in loop.callers.items() if turn < loop.turn}
            # One model makes the same calls for each item.
            if None in earlier if module is None else earlier - {None} and module not in earlier:
                loop.second_call = loop.second_call or event
            if not loop.second_call:
                loop.callers.setdefault(module, loop.turn)


def _outermost_module(frames: list[FrameType]) -> int | None:
    calls = [frame for frame in frames if frame.f_code.co_qualname == "Module._call_impl"]
    return id(calls[-1].f_locals["self"]) if calls else None


def paired(value: Any, by: str) -> Any:
    for each in _within(value) if _marks else ():
        if (order := _order_of(each)) and not _is_sharded(each):
            _tell(by, order, _here(1))
    return value


def _is_sharded(value: Any) -> bool:
    """Whether at most one module in it still has parameters that would join a common buffer."""
    if not isinstance(value, nn.Module):
        return False
    plain = [name for name, weight in value.named_parameters() if type(weight) is nn.Parameter]
    return len({name.partition(".")[0] for name in plain}) < 2


def loads(owner: Any) -> Any:
    if isinstance(owner, Optimizer) and (order := _order_of(owner)):
        _tell("state", order, _here(1))
    return owner


def parted(value: Any) -> Any:
    order = _order_of(value) if _marks and type(value) in (list, tuple) else None
    return value if order is None else _Parts(value, order)


@dataclass
class _Parts:
    items: Any
    order: Order

    def __getitem__(self, index: Any) -> Any:
        part, is_slice = self.items[index], isinstance(index, slice)
        start = index.indices(len(self.items))[0] if is_slice else int(index)
        _tell("part", self.order, _here(1), start=start)
        if is_slice:
            _mark(part, self.order)
        return part


def remainder(number: Any, divisor: Any, is_a_counter: bool) -> Any:
    frame = id(sys._getframe(1))
    loops = [loop for loop in _thread.loops if is_a_counter and loop.frame == frame]
    order = loops[-1].order if loops else _order_of(number) if isinstance(number, int) else None
    if order and isinstance(divisor, int) and divisor > 1:
        size = dist.get_world_size() if dist.is_initialized() else os.environ.get("WORLD_SIZE", 1)
        if int(size) % divisor == 0:
            _tell("owner", order, _here(1))
    return number % divisor


# `torch.compile` and `torch.export` get the program as it was written.
_PASS_ON = note, note_within, note_hashed, forget, sent, each, fills, trains, paired, loads, parted
for _function in _PASS_ON:
    compile_as(_function, lambda value, *_: value)
compile_as(begin, lambda: 0)
compile_as(end, lambda start, value: value)
compile_as(remainder, lambda number, divisor, _: number % divisor)
