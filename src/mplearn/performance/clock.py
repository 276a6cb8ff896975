"""Replay a measured run against a model of the hardware.

A stream runs its kernels in order, and stops where the program waits for a call or an event. One
more stream runs a rank's calls in the order of issue, a batch's transfers together.
A call starts when it is at the front on every rank that takes part, and ends on all at once.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from mplearn.performance.fitting import ranks_that_overflow
from mplearn.performance.hardware import Hardware
from mplearn.performance.matched_calls import MatchedCalls, match_calls
from mplearn.performance.spans import Sample, Span
from mplearn.performance.streams import SharedGpu, by_stream, with_idle_waits
from mplearn.performance.timeline import Timeline
from mplearn.performance.usage import (
    Awaited,
    Kernel,
    MemoryLevel,
    Recorded,
    Started,
    Step,
    Usage,
    Waited,
)
from mplearn.tracing.events import Event, Trace
from mplearn.wording import count, format_bytes, format_ranks


def predict(trace: Trace, usage: Sequence[Usage], hardware: Hardware, nodes: int = 1) -> Timeline:
    matches = list(match_calls(trace, hardware, nodes))
    notes = []
    replay = _Replay(trace, usage, hardware, matches, queued=True)
    if not replay.run():
        notes.append(
            "In NCCL's order these calls wait for one another, so this run could hang: see its "
            "hazards. Here each call starts without queueing behind its rank's earlier ones."
        )
        replay = _Replay(trace, usage, hardware, matches, queued=False)
        replay.run_past_any_wait()
    if unmatched := sum(map(len, trace)) - sum(len(match.events) for match in matches):
        notes.append(f"Left out: {count(unmatched, 'call')} that no other rank answered.")
    if over := ranks_that_overflow(usage, hardware):
        notes.append(
            f"This would not fit: the peak on {format_ranks(over)} is more than the "
            f"{format_bytes(hardware.memory_bytes)} of one {hardware.name}."
        )
    return Timeline(
        hardware,
        nodes,
        tuple(rank.sorted_spans() for rank in replay.ranks),
        tuple(rank.memory() for rank in replay.ranks),
        tuple(notes),
    )


@dataclass(eq=False)
class _PendingCalls:
    """Matched calls whose ranks are still arriving."""

    calls: list[Event]
    seconds: float
    absent: int
    start: float = 0.0


@dataclass(eq=False)
class _Stream:
    steps: deque[tuple[int, Step]]  # with their places among all of the rank's steps
    now: float = 0.0
    is_busy: bool = False  # a shared GPU has its kernel


@dataclass(eq=False)
class _RankState:
    number: int
    events: Sequence[Event]
    streams: dict[int, _Stream]
    gpu: SharedGpu | None  # only if several streams have kernels
    due: float = math.inf  # when a kernel next starts or ends on it
    recorded: dict[tuple[int, int], float] = field(default_factory=dict)  # by stream and event
    pending: dict[int, _PendingCalls] = field(default_factory=dict)  # by call, like the next two
    issued: dict[int, float] = field(default_factory=dict)
    ends: dict[int, float] = field(default_factory=dict)
    queue: deque[Event] = field(default_factory=deque)
    running: int = 0  # calls that are at the front, and have not ended
    front_batch: int | None = None
    front_since: float = 0.0
    latest_end: float = 0.0
    spans: list[Span] = field(default_factory=list)
    levels: dict[int, Sample] = field(default_factory=dict)  # by place among the steps

    @classmethod
    def of(
        cls, number: int, events: Sequence[Event], used: Usage, hardware: Hardware
    ) -> _RankState:
        queues = by_stream(used._steps)
        computing = sum(any(isinstance(s, Kernel) for _, s in queue) for queue in queues.values())
        streams = {stream: _Stream(queue) for stream, queue in queues.items()}
        return cls(number, events, streams, SharedGpu(hardware) if computing > 1 else None)

    def sorted_spans(self) -> tuple[Span, ...]:
        spans = with_idle_waits(self.spans) if len(self.streams) > 1 else self.spans
        return tuple(sorted(spans, key=attrgetter("start", "name")))

    def memory(self) -> tuple[Sample, ...]:
        """The host allocates and frees in the program's order, whichever stream is ahead."""
        samples = [self.levels[place] for place in sorted(self.levels)]
        times = itertools.accumulate((sample.time for sample in samples), max)
        return tuple(Sample(time, live, saved) for time, (_, live, saved) in zip(times, samples))


class _Replay:
    """Each stream goes as far as it can, and goes on when what it waits for gets its time.

    Only kernels that share a GPU affect one another, so only those are taken in the order of time.
    """

    def __init__(
        self,
        trace: Trace,
        usage: Sequence[Usage],
        hardware: Hardware,
        matches: Sequence[MatchedCalls],
        queued: bool,
    ) -> None:
        self.ranks = [_RankState.of(n, trace[n], used, hardware) for n, used in enumerate(usage)]
        self._hardware, self._queued = hardware, queued
        self._ready = deque(self.ranks)
        self._changes: list[tuple[float, int]] = []  # a heap: when a rank's shared GPU is due
        # A call from before `restart_measuring` is not replayed, and keeps nobody waiting.
        replayed = [{s.call for s in used._steps if isinstance(s, Started)} for used in usage]
        for events, seconds in matches:
            calls = [event for event in events if event.index in replayed[event.rank]]
            matched = _PendingCalls(calls, seconds, absent=len(calls))
            for event in calls:
                self.ranks[event.rank].pending[event.index] = matched
        for rank in self.ranks:
            rank.queue += (rank.events[call] for call in sorted(rank.pending))

    def run(self) -> bool:
        """Whether every rank got to its end."""
        self._go_on()
        return not any(rank.running or _first_unfinished(rank) for rank in self.ranks)

    def run_past_any_wait(self) -> None:
        """The run did finish, so only a wrong guess at a receive's source can hold it up now."""
        self._go_on()
        for rank in self.ranks:
            while stream := _first_unfinished(rank):
                stream.steps.popleft()
                self._ready.append(rank)
                self._go_on()

    def _go_on(self) -> None:
        while self._ready or self._changes:
            rank = self._ready.popleft() if self._ready else self._advance_a_gpu()
            while sum(self._compute(rank, *stream) for stream in rank.streams.items()):
                pass  # one stream may have recorded the event that another waits for
            self._communicate(rank)
            if rank.gpu and (due := rank.gpu.next_change()) != rank.due:
                rank.due = due
                heapq.heappush(self._changes, (due, rank.number))

    def _advance_a_gpu(self) -> _RankState:
        time, number = heapq.heappop(self._changes)
        rank = self.ranks[number]
        if rank.gpu and rank.due == time < math.inf:  # or it has changed since
            rank.due = math.inf
            for span in rank.gpu.advance():
                rank.spans.append(span)
                rank.streams[span.stream].now, rank.streams[span.stream].is_busy = span.end, False
        return rank

    def _compute(self, rank: _RankState, number: int, stream: _Stream) -> bool:
        """Whether the stream got any further."""
        before = len(stream.steps)
        while stream.steps and not stream.is_busy:
            place, step = stream.steps[0]
            match step:
                case Kernel() if rank.gpu:
                    rank.gpu.launch(number, step, stream.now)
                    stream.is_busy = True
                case Kernel(name, phase, flops, moved_bytes):
                    end = stream.now + self._hardware.kernel_seconds(flops, moved_bytes)
                    rank.spans.append(Span("compute", stream.now, end, name, phase, stream=number))
                    stream.now = end
                case MemoryLevel(live, saved):
                    rank.levels[place] = Sample(stream.now, live, saved)
                case Started(call):
                    rank.issued[call] = stream.now
                case Waited(call) if call in rank.pending:
                    if call not in rank.ends:
                        break
                    if (end := rank.ends[call]) > stream.now:
                        rank.spans.append(_span("waiting", stream.now, end, rank.events[call]))
                        stream.now = end
                case Recorded(_, event):
                    rank.recorded[number, event] = stream.now
                case Awaited(_, other, event):
                    if (other, event) not in rank.recorded:
                        break
                    stream.now = max(stream.now, rank.recorded[other, event])
            stream.steps.popleft()
        return len(stream.steps) < before

    def _communicate(self, rank: _RankState) -> None:
        while rank.queue and (event := rank.queue[0]).index in rank.issued:
            joins_front = event.batch is not None and event.batch == rank.front_batch
            if self._queued and not joins_front:
                if rank.running:
                    return
                rank.front_batch, rank.front_since = event.batch, rank.latest_end
            rank.queue.popleft()
            rank.running += 1
            self._arrive(rank.pending[event.index], max(rank.issued[event.index], rank.front_since))

    def _arrive(self, matched: _PendingCalls, time: float) -> None:
        matched.start = max(matched.start, time)
        matched.absent -= 1
        if matched.absent:
            return
        end = matched.start + matched.seconds
        for event in matched.calls:
            rank = self.ranks[event.rank]
            rank.ends[event.index] = end
            rank.latest_end = max(rank.latest_end, end)
            rank.running -= 1
            if matched.seconds:
                rank.spans.append(_span("communication", matched.start, end, event))
            self._ready.append(rank)


def _first_unfinished(rank: _RankState) -> _Stream | None:
    """The stream that is held at the earliest of the program's steps."""
    unfinished = (stream for stream in rank.streams.values() if stream.steps)
    return min(unfinished, key=lambda stream: stream.steps[0][0], default=None)


def _span(kind: str, start: float, end: float, event: Event) -> Span:
    name = event.kind
    if event.is_transfer and event.peer is not None:
        name += f" {'to' if event.kind == 'send' else 'from'} {event.peer}"
    return Span(kind, start, end, name, event.phase, str(event.location))
