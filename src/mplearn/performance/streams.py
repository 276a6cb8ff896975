"""What the clock needs for a rank that uses several streams."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from mplearn.performance.hardware import Hardware
from mplearn.performance.spans import Span
from mplearn.performance.usage import Awaited, Kernel, Recorded, Step, Switched


def by_stream(steps: Sequence[Step]) -> dict[int, deque[tuple[int, Step]]]:
    """Each stream's steps, with their places among all. A host's wait holds every stream."""
    queues: defaultdict[int, deque[tuple[int, Step]]] = defaultdict(deque)
    recorded: set[tuple[int, int]] = set()  # not those from before `restart_measuring`
    host: dict[int, int] = {}  # each stream's latest event that the host has waited for
    known: dict[int, dict[int, int]] = {}  # what `host` was at each stream's last step
    current = 0
    for place, step in enumerate(steps):
        stream = current
        match step:
            case Switched(current):
                continue
            case Recorded(stream, event):
                recorded.add((stream, event))
            case Awaited(_, other, event) if (other, event) not in recorded:
                continue
            case Awaited(None, other, event):
                host = host | {other: max(event, host.get(other, 0))}
                continue
            case Awaited(int(stream)):
                pass
        if known.get(stream) is not host:
            known[stream] = host
            queues[stream] += ((place, Awaited(stream, *event)) for event in host.items())
        queues[stream].append((place, step))
    return queues


@dataclass
class _LaunchedKernel:
    kernel: Kernel
    start: float
    left: float  # seconds, if it had the GPU to itself
    matmul_share: float
    memory_share: float


class SharedGpu:
    """Kernels run side by side. All slow down alike when together they need more than the GPU's
    matmul rate, or more than its memory bandwidth."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._now = 0.0
        self._waiting: dict[int, _LaunchedKernel] = {}  # by stream, like `_running`
        self._running: dict[int, _LaunchedKernel] = {}

    def launch(self, stream: int, kernel: Kernel, time: float) -> None:
        seconds = self._hardware.kernel_seconds(kernel.flops, kernel.moved_bytes)
        matmul = kernel.flops / self._hardware.matmul_flops
        memory = kernel.moved_bytes / self._hardware.memory_bandwidth
        shares = (part / seconds if seconds else 0.0 for part in (matmul, memory))
        self._waiting[stream] = _LaunchedKernel(kernel, max(time, self._now), seconds, *shares)

    def next_change(self) -> float:
        starts = (run.start for run in self._waiting.values())
        return min((*starts, *map(self._end, self._running.values())), default=math.inf)

    def advance(self) -> list[Span]:
        """Go on to the next change. Returns the kernels that end there."""
        time = self.next_change()
        done = {stream: run for stream, run in self._running.items() if self._end(run) <= time}
        progress = (time - self._now) / self._slowdown()
        self._running = {s: run for s, run in self._running.items() if s not in done}
        for run in self._running.values():
            run.left = max(0.0, run.left - progress)
        for stream in [stream for stream, run in self._waiting.items() if run.start <= time]:
            self._running[stream] = self._waiting.pop(stream)
        self._now = time
        return [
            Span("compute", run.start, time, run.kernel.name, run.kernel.phase, stream=stream)
            for stream, run in done.items()
        ]

    def _end(self, run: _LaunchedKernel) -> float:
        return self._now + run.left * self._slowdown()

    def _slowdown(self) -> float:
        runs = self._running.values()
        return max(1.0, sum(r.matmul_share for r in runs), sum(r.memory_share for r in runs))


def with_idle_waits(spans: Sequence[Span]) -> Iterator[Span]:
    """A rank waits only while none of its streams computes, and for one call at a time."""
    yield from (span for span in spans if span.kind != "waiting")
    in_order = sorted(spans, key=attrgetter("start"))
    kernels = deque(span for span in in_order if span.kind == "compute")
    reached = 0.0
    for wait in (span for span in in_order if span.kind == "waiting"):
        while (start := max(reached, wait.start)) < wait.end:
            if kernels and kernels[0].start <= start:
                reached = max(reached, kernels.popleft().end)
            else:
                reached = min(wait.end, kernels[0].start) if kernels else wait.end
                yield wait._replace(start=start, end=reached)
