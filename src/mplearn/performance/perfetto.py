"""A timeline in Chrome's trace format: a process for each rank, and times in microseconds."""

from collections.abc import Iterator, Sequence
from typing import Any

from mplearn.performance.spans import Sample, Span

Record = dict[str, Any]


def chrome_trace(
    spans: Sequence[Sequence[Span]], memory: Sequence[Sequence[Sample]], gpu: str, about: Record
) -> Record:
    records: list[Record] = []
    for rank in range(len(spans)):
        name = f"rank {rank} (predicted, {gpu})"
        of_rank = [
            {"ph": "M", "name": "process_name", "args": {"name": name}},
            {"ph": "M", "name": "process_sort_index", "args": {"sort_index": rank}},
            *_slices(spans[rank]),
            *_counters(memory[rank]),
        ]
        records += [{"pid": rank + 1, "tid": 0} | record for record in of_rank]  # 0 is reserved
    return {"traceEvents": records, "displayTimeUnit": "ms", "otherData": about}


def _slices(spans: Sequence[Span]) -> Iterator[Record]:
    # Slices on one track may not overlap, so transfers that run side by side get a track each.
    busy_until: list[float] = []
    streams = sorted({0, *(span.stream for span in spans)})
    for span in spans:
        track = 1 + streams.index(span.stream)
        if span.kind == "communication":
            free = (lane for lane, end in enumerate(busy_until) if end <= span.start)
            lane = next(free, len(busy_until))
            busy_until[lane : lane + 1] = [span.end]
            track = 1 + len(streams) + lane
        start, end = _microseconds(span.start), _microseconds(span.end)
        yield {
            "ph": "X",
            "tid": track,
            "name": f"wait for {span.name}" if span.kind == "waiting" else span.name,
            "cat": span.kind,
            "ts": start,
            "dur": round(end - start, 3),
            "args": {"phase": span.phase} | ({"line": span.line} if span.line else {}),
        }
    names = [f"compute, stream {stream}" if stream else "compute" for stream in streams]
    for track, name in enumerate([*names, *["communication"] * len(busy_until)], start=1):
        yield {"ph": "M", "tid": track, "name": "thread_name", "args": {"name": name}}


def _counters(memory: Sequence[Sample]) -> Iterator[Record]:
    for time, live, saved in memory:
        levels = {"live": live, "saved for backward": saved}
        yield {"ph": "C", "name": "bytes", "ts": _microseconds(time), "args": levels}


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)  # to whole nanoseconds, or neighbours could seem to overlap
