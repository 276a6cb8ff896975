"""Read a step from the files that torch.profiler writes, as the spans of a timeline."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mplearn.errors import UsageError
from mplearn.performance.spans import Span

_Event = dict[str, Any]  # in Chrome's trace format, with "ts" and "dur" in microseconds


@dataclass(frozen=True)
class RecordedStep:
    spans: tuple[tuple[Span, ...], ...]  # by rank, on one clock, from the first rank's start
    on_gpus: bool


def read_step(paths: Sequence[Path]) -> RecordedStep:
    """The quickest step in these files, one a rank, all from one machine.

    The program must mark each step, and its backward, with `record_function("step")` and
    `record_function("backward")`, and synchronise its GPU before a step ends.
    """
    ranks = [_events(path) for path in paths]
    steps = list(zip(*(_marks(events, "step") for events in ranks)))
    if not steps:
        raise UsageError('Every rank\'s trace needs a step inside record_function("step").')
    step = min(steps, key=lambda marks: max(map(_end, marks)) - min(m["ts"] for m in marks))
    zero = min(mark["ts"] for mark in step)
    on_gpus = any(event["cat"] == "kernel" for event in ranks[0])
    spans = []
    for events, mark in zip(ranks, step):
        busy = list(_work([e for e in events if _within(e["ts"], mark)], on_gpus, zero))
        spans.append(tuple(sorted([*busy, *_waits(busy)], key=lambda span: span.start)))
    return RecordedStep(tuple(spans), on_gpus)


def _events(path: Path) -> list[_Event]:
    try:
        trace = json.loads(Path(path).read_bytes())
        base = trace.get("baseTimeNanoseconds", 0) // 1000
        timed = [e for e in trace["traceEvents"] if "dur" in e and "cat" in e]
        return sorted((e | {"ts": base + e["ts"]} for e in timed), key=lambda e: e["ts"])
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(f"{path} is not a file from export_chrome_trace.") from None


def _marks(events: list[_Event], name: str) -> list[_Event]:
    return [e for e in events if e["cat"] == "user_annotation" and e["name"] == name]


def _end(event: _Event) -> float:
    return event["ts"] + event["dur"]


def _within(time: float, event: _Event) -> bool:
    return event["ts"] <= time <= _end(event)


def _work(events: list[_Event], on_gpus: bool, zero: float) -> Iterator[Span]:
    """On a GPU, its kernels. On a CPU, the main thread's operators and gloo's calls."""
    backward, main = _marks(events, "backward"), _marks(events, "step")[0]["tid"]
    launches = {
        e["args"]["correlation"]: e["ts"]
        for e in events
        if e["cat"] in ("cuda_runtime", "cuda_driver") and "correlation" in e.get("args", {})
    }
    for event in events:
        name, issued = event["name"], event["ts"]
        if on_gpus and event["cat"] == "kernel":
            kind = "communication" if name.startswith("nccl") else "compute"
            issued = launches.get(event.get("args", {}).get("correlation"), issued)
        elif not on_gpus and name.startswith("gloo:"):
            kind = "communication"
        elif not on_gpus and name.startswith("aten::") and event["tid"] == main:
            kind = "compute"
        else:
            continue
        phase = "backward" if backward and issued >= backward[0]["ts"] else "forward"
        yield Span(kind, (event["ts"] - zero) / 1e6, (_end(event) - zero) / 1e6, name, phase)


def _waits(busy: list[Span]) -> Iterator[Span]:
    """Where a call is under way and nothing is computed."""
    computing = [span for span in busy if span.kind == "compute"]
    reached = 0.0
    for call in (span for span in busy if span.kind == "communication"):
        reached = max(reached, call.start)
        for span in computing:
            if span.start >= call.end:
                break
            if span.start > reached:
                yield call._replace(kind="waiting", start=reached, end=span.start)
            reached = max(reached, span.end)
        if reached < call.end:
            yield call._replace(kind="waiting", start=reached)
            reached = call.end
