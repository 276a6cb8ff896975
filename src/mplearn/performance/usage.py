"""What a meter found on one rank."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from mplearn.tracing.locations import Location
from mplearn.wording import format_bytes

PARTS = (
    "parameters",
    "gradients",
    "optimizer state",
    "activations",
    "communication buffers",
    "temporaries",
)


class Kernel(NamedTuple):
    """One kernel's work."""

    name: str
    phase: str  # "backward" while autograd runs, else "forward"
    flops: int
    moved_bytes: int  # read from memory and written to it


class MemoryLevel(NamedTuple):
    """The bytes in use from here on."""

    live: int
    saved: int  # the part of `live` that autograd keeps for backward, parameters aside


class Started(NamedTuple):
    call: int  # the event's index in the rank's trace


class Waited(NamedTuple):
    call: int


class Switched(NamedTuple):
    stream: int  # kernels, calls and waits go to this stream from here on. The default stream is 0


class Recorded(NamedTuple):
    """An event marks a stream's work so far."""

    stream: int
    event: int


class Awaited(NamedTuple):
    """A stream waits for an event. With None the host does, and so all later work."""

    waiter: int | None
    stream: int
    event: int


Step = Kernel | MemoryLevel | Started | Waited | Switched | Recorded | Awaited


class PeakMemory(NamedTuple):
    """The moment at which a rank's fullest GPU holds the most."""

    parts: dict[str, int]  # the bytes of each of `PARTS`
    phase: str
    location: Location | None

    @property
    def total(self) -> int:
        return sum(self.parts.values())


@dataclass
class Shortcuts:
    """What a rank has left out, to be measured at a size that this machine cannot compute."""

    reads: dict[Location, None] = field(default_factory=dict)  # the lines that got placeholders
    files: dict[str, None] = field(default_factory=dict)  # those that were left as they were
    stopped_after: int | None = None  # this many optimizer steps
    mirrors: int | None = None  # the rank that stood in for this one, from the first forward pass


@dataclass(frozen=True, repr=False)
class Usage:
    forward_flops: int
    backward_flops: int  # recomputation included
    peak_bytes: int  # the most that was live at once
    saved_bytes: int  # the most that autograd kept for backward at once, parameters aside
    _steps: tuple[Step, ...]  # everything in order, for the clock
    peak: PeakMemory | None = None  # only with simulated GPUs
    _steps_taken: int = 0  # by the optimizer that took the most
    _offloads: bool = False  # FSDP keeps shards on the host, which count as if on the GPU
    _shortcuts: Shortcuts | None = None

    @classmethod
    def _of(cls, steps: tuple[Step, ...]) -> Usage:
        operations = [step for step in steps if isinstance(step, Kernel)]
        levels = [step for step in steps if isinstance(step, MemoryLevel)]
        return cls(
            sum(operation.flops for operation in operations if operation.phase == "forward"),
            sum(operation.flops for operation in operations if operation.phase == "backward"),
            max((level.live for level in levels), default=0),
            max((level.saved for level in levels), default=0),
            steps,
        )

    @property
    def flops(self) -> int:
        return self.forward_flops + self.backward_flops

    @property
    def has_values(self) -> bool:
        """False if the rank ran without the values of its large tensors."""
        return self._shortcuts is None

    @property
    def _fullest_gpu_bytes(self) -> int:
        return self.peak.total if self.peak else self.peak_bytes

    @property
    def live_bytes(self) -> list[int]:
        """The bytes in use at the start, and after each change."""
        return [step.live for step in self._steps if isinstance(step, MemoryLevel)]

    def __repr__(self) -> str:
        return (
            f"{format_flops(self.forward_flops)} forward, "
            f"{format_flops(self.backward_flops)} backward; "
            f"peak memory {format_bytes(self.peak_bytes)}, "
            f"saved activations {format_bytes(self.saved_bytes)}"
        )


def format_flops(flops: float) -> str:
    for prefix, scale in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if flops >= scale:
            return f"{flops / scale:,.2f} {prefix}FLOP"
    return f"{flops:.0f} FLOP"
