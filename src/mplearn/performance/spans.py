"""What a timeline is made of, whether it was predicted or read from a profiler's file."""

from typing import NamedTuple


class Span(NamedTuple):
    """A rank either computes or waits. Its communication runs beside both."""

    kind: str  # "compute", "communication" or "waiting"
    start: float  # seconds
    end: float
    name: str  # the kernel, or the call that runs or is waited for
    phase: str  # "forward" or "backward"
    line: str = ""  # where the call was made
    stream: int = 0  # of a kernel. The default stream is 0


class Sample(NamedTuple):
    """A rank's memory from `time` on."""

    time: float
    live: int
    saved: int
