"""A sampler that shuffles, and gives the same order in every epoch. One rank can see that alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from mplearn.tracing.hazards import Hazard
from mplearn.tracing.locations import Location, nearest_line
from mplearn.watching.steps.history import WRONG_EVERYWHERE, Steps
from mplearn.wording import format_list

_SHUFFLERS = RandomSampler, SubsetRandomSampler, WeightedRandomSampler
_KEPT_LOOPS = 32
_BY_CHANCE = 1e-4


@dataclass
class _Epoch:
    indices: list[Any]  # the first ones. The loader adds to this list
    dataset: int
    sampler: str
    number: Any  # what `set_epoch` was given, if the sampler has that method
    is_seeded_by_number: bool
    line: Location
    batches: int = 0
    trained: int = 0  # the batches that a backward pass followed
    optimizer: Steps | None = None


@dataclass
class _Loop:
    """The epochs in which one optimizer trained on one dataset."""

    first: _Epoch
    epochs: int = 1
    repeats: bool = True
    one_number: bool = True


class Epochs:
    def __init__(self) -> None:
        self._open: dict[int, _Epoch] = {}  # by the dataset's id
        self._latest: _Epoch | None = None
        self._awaits_backward = False
        self._loops: dict[tuple[Any, ...], _Loop] = {}

    def fetched(self, dataset: Any, sampler: Any, indices: list[Any], number: int) -> None:
        if number == 1:
            self._start(id(dataset), _shuffler(sampler), indices)
        epoch = self._open.get(id(dataset))
        self._latest = epoch if epoch and epoch.indices is indices else None
        if self._latest:
            self._latest.batches, self._awaits_backward = number, True

    def backward(self) -> None:
        if self._latest and self._awaits_backward:
            self._latest.trained += 1
        self._awaits_backward = False

    def stepped(self, optimizer: Steps) -> None:
        if self._latest and not self._latest.optimizer:
            self._latest.optimizer = optimizer

    def hazards(self, rank: int) -> Iterator[Hazard]:
        while self._open:
            self._close(self._open.popitem()[1])
        for loop in self._loops.values():
            if loop.repeats and loop.epochs > 1 and _is_no_accident(loop):
                yield _hazard(rank, loop)

    def _start(self, dataset: int, sampler: Any, indices: list[Any]) -> None:
        if sampler is None:
            return
        if dataset in self._open or len(self._open) >= _KEPT_LOOPS:
            self._close(
                self._open.pop(dataset if dataset in self._open else next(iter(self._open)))
            )
        number = getattr(sampler, "epoch", None) if hasattr(sampler, "set_epoch") else None
        is_torchs = type(sampler).__iter__ is DistributedSampler.__iter__
        name = type(sampler).__name__
        self._open[dataset] = _Epoch(indices, dataset, name, number, is_torchs, nearest_line())

    def _close(self, epoch: _Epoch) -> None:
        # Validation has no backward passes, and a peek has one batch.
        is_training = epoch.optimizer and epoch.trained >= max(2, epoch.batches / 2)
        if not is_training or not all(isinstance(index, int) for index in epoch.indices):
            return
        key = epoch.dataset, epoch.optimizer, epoch.line
        if loop := self._loops.get(key):
            loop.epochs += 1
            loop.repeats &= all(a == b for a, b in zip(loop.first.indices, epoch.indices))
            loop.one_number &= epoch.number == loop.first.number
            del loop.first.indices[len(epoch.indices) :]
        elif len(self._loops) < _KEPT_LOOPS:
            self._loops[key] = _Loop(epoch)


def _shuffler(sampler: Any, depth: int = 4) -> Any:
    """The sampler that is meant to shuffle, which may be inside others."""
    if isinstance(sampler, _SHUFFLERS) or getattr(sampler, "shuffle", None) is True:
        return sampler
    for name in ("sampler", "batch_sampler") if depth else ():
        if (inner := getattr(sampler, name, None)) is not None:
            return _shuffler(inner, depth - 1)
    return sampler if hasattr(sampler, "set_epoch") and not hasattr(sampler, "shuffle") else None


def _is_no_accident(loop: _Loop) -> bool:
    first = loop.first
    assert first.optimizer
    if loop.epochs == 2 and first.optimizer.rewritten_after:
        return False  # the program may have loaded a checkpoint, to run its epoch again
    if first.is_seeded_by_number and loop.one_number:
        return True
    if first.indices == sorted(first.indices):  # it does not shuffle after all
        return False
    orders = math.lgamma(len(set(first.indices)) + 1)
    return -orders * (loop.epochs - 1) < math.log(_BY_CHANCE)


def _hazard(rank: int, loop: _Loop) -> Hazard:
    first = loop.first
    start = format_list([str(index) for index in first.indices[:4]])
    message = (
        f"This loader's {first.sampler} repeats its order: its {loop.epochs} epochs have the same "
        f"batches. On rank {rank} each starts with samples {start}."
    )
    if first.number is not None and loop.one_number:
        message += f" The sampler's epoch is {first.number} each time."
        fix = "Call `sampler.set_epoch(epoch)` before each epoch, with a new number each time."
    else:
        fix = (
            "Seed the sampler's generator once, before the first epoch, or add the epoch's number "
            "to the seed."
        )
    fails_on = f"{WRONG_EVERYWHERE}: the data is shuffled only once"
    return Hazard("same_order", (rank,), first.line, message, fails_on, fix)
