"""What a rank remembers of its training. It sends all of it when its program has returned."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from mplearn.tracing.locations import UNKNOWN, Location
from mplearn.tracing.watches import Sighting
from mplearn.watching.steps.samples import Sample

WRONG_EVERYWHERE = "every backend, with no error"


@dataclass(frozen=True)
class Milestone(Sighting):
    """Sent only around an optimizer's first steps. It shows what the calls in between carry."""

    name: Literal["forward", "backward", "stepped"]
    is_last: bool


class Look(NamedTuple):
    """One parameter in one step."""

    before: Sample
    grad: Sample | None
    after: Sample
    settings: dict[str, Any]  # the learning rate and the like


@dataclass(eq=False)
class Steps:
    """One optimizer's steps."""

    rank: int
    made_at: Location
    line: Location = UNKNOWN  # of its first step
    count: int = 0
    # How many backward passes came before each step, as [passes, steps in a row with that many].
    rhythm: list[list[int]] = field(default_factory=list)
    calls: int = 0  # a hash of how many calls the rank had made at each step
    communicates: bool = False  # inside `step()`
    rewritten_after: int = 0  # the last step after which other code changed its weights
    summed: int = 0  # how many numbers the rank had summed over ranks at its last step
    is_summed_at_the_end: bool = False  # only then did it sum as many numbers as it has weights


class WeightKey(NamedTuple):
    """It is equal for replicas."""

    name: str | int  # or its number in the optimizer
    shape: tuple[int, ...]
    dtype: torch.dtype
    shard: tuple[int, ...]  # of a DTensor
    copy: int = 0  # two models, or two optimizers, may use one name


@dataclass(eq=False)
class Weight:
    """One parameter of one optimizer."""

    steps: Steps
    name: str  # in its module, or "" if it is in none
    key: WeightKey
    layer: str  # the class of the module that owns it
    declared_by: Literal["", "DDP", "DTensor"] = ""
    replicas: tuple[int, ...] = ()  # the ranks that it is declared to be equal on
    is_local: bool = False  # DDP was told to let it differ
    looks: dict[int, Look] = field(default_factory=dict)  # by step
    last: Sample = b""  # when it was last seen

    @property
    def rank(self) -> int:
        return self.steps.rank

    @property
    def shape(self) -> tuple[int, ...]:
        return self.key.shape

    @property
    def start(self) -> Sample:
        return next(iter(self.looks.values())).before if self.looks else b""

    @property
    def is_trained(self) -> bool:
        return any(look.grad is not None for look in self.looks.values())

    def __str__(self) -> str:
        if not self.name:
            return f"parameter {self.key.name} of the optimizer (shape {list(self.shape)})"
        return f"`{self.name}`" if "." in self.name else f"`{self.name}` of {self.layer}"


class BatchSeen(NamedTuple):
    """What one backward pass was computed from."""

    line: Location
    shape: tuple[int, ...]  # of the model's first input
    first: int  # its checksum
    inputs: tuple[int | None, ...]  # a checksum for each module that was called
    loss: int | None
    origin: Literal["loader", "noise", "unknown"]


@dataclass(frozen=True)
class History(Sighting):
    optimizers: list[Steps]
    weights: list[Weight]
    batches: list[BatchSeen]  # the first few
    backward_passes: int
    overflows: list[int]  # after how many backward passes a `GradScaler` skipped a step
    architecture: int  # a checksum of the printed modules
    has_dropout: bool
    may_send_weights: bool  # after its first step, it made a call that could carry them
