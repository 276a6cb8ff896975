"""Replay a measured run against a model of the hardware.

Each rank has two streams, as a GPU does. One runs its kernels in order, and stops where the program
waits for a call. The other runs its calls in the order of issue, a batch's transfers together.
A call starts when it is at the front on every rank that takes part, and ends on all at once.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from mplearn.performance.hardware import Hardware
from mplearn.performance.matched_calls import MatchedCalls, match_calls
from mplearn.performance.spans import Sample, Span
from mplearn.performance.timeline import Timeline
from mplearn.performance.usage import Kernel, MemoryLevel, Started, Step, Usage, Waited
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
    if over := [rank for rank, used in enumerate(usage) if used.peak_bytes > hardware.memory_bytes]:
        notes.append(
            f"This would not fit: the peak on {format_ranks(over)} is more than the "
            f"{format_bytes(hardware.memory_bytes)} of one {hardware.name}."
        )
    return Timeline(
        hardware,
        nodes,
        tuple(tuple(sorted(rank.spans, key=attrgetter("start", "name"))) for rank in replay.ranks),
        tuple(tuple(rank.memory) for rank in replay.ranks),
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
class _RankState:
    events: Sequence[Event]
    steps: Iterator[Step]
    now: float = 0.0  # on the compute stream
    awaited: int | None = None
    pending: dict[int, _PendingCalls] = field(default_factory=dict)  # by call, like `ends`
    ends: dict[int, float] = field(default_factory=dict)
    queue: deque[tuple[Event, float]] = field(default_factory=deque)  # with the time of issue
    running: int = 0  # calls that are at the front, and have not ended
    front_batch: int | None = None
    front_since: float = 0.0
    latest_end: float = 0.0
    spans: list[Span] = field(default_factory=list)
    memory: list[Sample] = field(default_factory=list)


class _Replay:
    """Each rank goes as far as it can, and goes on when one of its calls gets its end."""

    def __init__(
        self,
        trace: Trace,
        usage: Sequence[Usage],
        hardware: Hardware,
        matches: Sequence[MatchedCalls],
        queued: bool,
    ) -> None:
        self.ranks = [_RankState(events, iter(used._steps)) for events, used in zip(trace, usage)]
        self._hardware, self._queued = hardware, queued
        self._ready = deque(self.ranks)
        # A call from before `restart_measuring` is not replayed, and keeps nobody waiting.
        replayed = [{s.call for s in used._steps if isinstance(s, Started)} for used in usage]
        for events, seconds in matches:
            calls = [event for event in events if event.index in replayed[event.rank]]
            matched = _PendingCalls(calls, seconds, absent=len(calls))
            for event in calls:
                self.ranks[event.rank].pending[event.index] = matched

    def run(self) -> bool:
        """Whether every rank got to its end."""
        self._go_on()
        return not any(rank.awaited is not None or rank.running for rank in self.ranks)

    def run_past_any_wait(self) -> None:
        """The run did finish, so only a wrong guess at a receive's source can hold it up now."""
        self._go_on()
        for rank in self.ranks:
            while rank.awaited is not None:
                rank.awaited = None
                self._ready.append(rank)
                self._go_on()

    def _go_on(self) -> None:
        while self._ready:
            rank = self._ready.popleft()
            self._compute(rank)
            self._communicate(rank)

    def _compute(self, rank: _RankState) -> None:
        while self._is_done_waiting(rank) and (step := next(rank.steps, None)) is not None:
            match step:
                case Kernel(name, phase, flops, moved_bytes):
                    end = rank.now + self._hardware.kernel_seconds(flops, moved_bytes)
                    rank.spans.append(Span("compute", rank.now, end, name, phase))
                    rank.now = end
                case MemoryLevel(live, saved):
                    rank.memory.append(Sample(rank.now, live, saved))
                case Started(call) if call in rank.pending:
                    rank.queue.append((rank.events[call], rank.now))
                case Waited(call) if call in rank.pending:
                    rank.awaited = call

    def _is_done_waiting(self, rank: _RankState) -> bool:
        if rank.awaited is None:
            return True
        end = rank.ends.get(rank.awaited)
        if end is None:
            return False
        if end > rank.now:
            rank.spans.append(_span("waiting", rank.now, end, rank.events[rank.awaited]))
            rank.now = end
        rank.awaited = None
        return True

    def _communicate(self, rank: _RankState) -> None:
        while rank.queue:
            event, issued = rank.queue[0]
            joins_front = event.batch is not None and event.batch == rank.front_batch
            if self._queued and not joins_front:
                if rank.running:
                    return
                rank.front_batch, rank.front_since = event.batch, rank.latest_end
            rank.queue.popleft()
            rank.running += 1
            self._arrive(rank.pending[event.index], max(issued, rank.front_since))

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


def _span(kind: str, start: float, end: float, event: Event) -> Span:
    name = event.kind
    if event.is_transfer and event.peer is not None:
        name += f" {'to' if event.kind == 'send' else 'from'} {event.peer}"
    return Span(kind, start, end, name, event.phase, str(event.location))
