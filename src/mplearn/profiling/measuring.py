"""Go through a sweep's points, and predict or measure each. A failure loses only its own point."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from mplearn.errors import Error, RankError, UsageError
from mplearn.launch import capacity
from mplearn.performance.hardware import A100, FLOAT_DTYPES, T4, Hardware
from mplearn.profiling.predicting import simulate
from mplearn.profiling.profiles import Profile, Row
from mplearn.profiling.stopwatch import Laps, Stopwatch, slowest_median
from mplearn.profiling.sweeps import Point, varied
from mplearn.wording import format_bytes

_HEADROOM = 1.25  # an allowance for what no meter counts: workspaces, buffers and fragmentation
_PROCESS_BYTES = 200e6  # and one for a worker before it has any tensor


@dataclass
class Sweep:
    points: Sequence[Point]
    result: Profile
    gpu: Hardware
    timeout: float
    progress: Callable[[str], object]
    rows: dict[Point, Row] = field(default_factory=dict)

    def predict(self) -> None:
        self.rows.update(self._simulated("predicting"))  # row by row, in case of an interrupt

    def measure(self, backend: str, warmup: int, repeats: int) -> None:
        self.gpu = replace(self.gpu, fused_attention=_fused_dtypes(backend))
        stopwatch, counts = Stopwatch(backend, warmup, repeats, self.timeout), self._count(backend)
        for ranks in sorted({point.ranks for point in counts}):
            left = [point for point in counts if point.ranks == ranks]
            while left:  # once, unless a point fails and takes the ranks with it
                with contextlib.suppress(RankError), stopwatch.launch(ranks) as time:
                    while left:
                        point = left.pop(0)
                        done = len(self.rows) + len(self.result.failed)
                        self._announce("timing", done + 1, point)
                        try:
                            laps = time(point)
                        except RankError as error:
                            self._fail(point, error)
                            raise
                        self.rows[point] = _measured(counts[point], laps, backend)

    def _count(self, backend: str) -> dict[Point, Row]:
        """Run every point on `meta` first, and refuse the sweep if one would not fit."""
        counts = {}
        for point in self.points:  # the largest mistakes are refused without waiting for that
            _check_room(point, _least_bytes(point), backend)
        for point, row in self._simulated("sizing"):
            _check_room(point, row.peak_bytes, backend)
            counts[point] = row
        return counts

    def _simulated(self, doing: str) -> Iterator[tuple[Point, Row]]:
        for number, point in enumerate(self.points, 1):
            self._announce(doing, number, point)
            try:
                yield point, simulate(point, self.gpu, self.timeout)
            except RankError as error:
                self._fail(point, error)

    def _announce(self, doing: str, number: int, point: Point) -> None:
        self.progress(
            f"[{number}/{len(self.points)}] {doing} {point.describe(varied(self.points))}"
        )

    def _fail(self, point: Point, error: Error) -> None:
        self.result.failed[point] = " ".join(str(error).split())


def _fused_dtypes(backend: str) -> tuple[str, ...]:
    """Those in which this machine's attention stores no scores."""
    if backend != "nccl":
        return FLOAT_DTYPES
    return (A100 if torch.cuda.get_device_capability(0) >= (8, 0) else T4).fused_attention


def _least_bytes(point: Point) -> float:
    """A rank's shard of the largest weights, with their gradients."""
    squares = {"embedding": 0, "mlp": 8, "attention": 4}.get(point.part, 12) * (point.layers or 1)
    weights = (squares * point.hidden + (point.vocab or 0)) * point.hidden
    return 2 * weights * getattr(torch, point.dtype).itemsize / point.ranks


def _measured(counted: Row, laps: Sequence[Laps], backend: str) -> Row:
    row = replace(
        counted,
        forward_seconds=slowest_median([rank.forward for rank in laps]),
        backward_seconds=slowest_median([rank.backward for rank in laps]),
        time_source="measured",
        backend=backend,
        hardware=torch.cuda.get_device_name(0) if backend == "nccl" else "CPU",
        nodes=1,
    )
    peaks = [rank.peak_bytes for rank in laps if rank.peak_bytes is not None]
    return replace(row, peak_bytes=max(peaks), memory_source="allocator") if peaks else row


def _check_room(point: Point, peak: float, backend: str) -> None:
    """Refuse a point whose ranks would each need `peak` bytes, if that is too much."""
    if backend == "nccl":
        needed, where = _HEADROOM * peak, "on each GPU"
        room = min(torch.cuda.get_device_properties(i).total_memory for i in range(point.ranks))
    else:
        needed, where = (_HEADROOM * peak + _PROCESS_BYTES) * point.ranks, "in all"
        room = capacity.free_memory()
    if needed > room:
        raise UsageError(
            f"{point.describe()} needs {format_bytes(needed)} or more {where}, and this machine has "
            f"{format_bytes(room)}. Use smaller sizes, or the backend sim, which allocates nothing."
        )
