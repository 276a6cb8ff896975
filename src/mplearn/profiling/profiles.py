"""A profile's results, as a table, as CSV and as JSON."""

from __future__ import annotations

import csv
import io
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from mplearn.performance.timeline import format_seconds
from mplearn.profiling.sweeps import SIZES, Point, varied
from mplearn.wording import count, paragraph

_MEMORY_SOURCES = {
    "counted": "Peak memory is counted by the simulator, from the sizes of the live tensors.",
    "allocator": "Peak memory is read from CUDA's allocator.",
}


@dataclass(frozen=True)
class Row(Point):
    """Every figure but `parameters` is that of the rank with the most."""

    forward_seconds: float
    backward_seconds: float
    peak_bytes: int
    parameters_per_rank: int
    parameters: int
    forward_sent_bytes: float
    backward_sent_bytes: float
    time_source: str  # "predicted" or "measured"
    memory_source: str  # "counted" or "allocator"
    backend: str
    hardware: str
    nodes: int

    @property
    def seconds(self) -> float:
        return self.forward_seconds + self.backward_seconds

    @property
    def sent_bytes(self) -> float:
        return self.forward_sent_bytes + self.backward_sent_bytes


@dataclass(repr=False)
class Profile:
    title: str  # where the times come from
    rows: list[Row] = field(default_factory=list)
    skipped: dict[Point, str] = field(default_factory=dict)  # each with its reason, like `failed`
    failed: dict[Point, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    interrupted: bool = False

    def memory_source(self) -> str:
        return _MEMORY_SOURCES[self.rows[0].memory_source] if self.rows else ""

    def fixed_sizes(self) -> str:
        """The sizes that the rows share."""
        names = [name for name in SIZES[1:] if name not in varied(self.rows)]
        values = {name: getattr(r, name) for name in names for r in self.rows if getattr(r, name)}
        return ", ".join(f"{name} {value}" for name, value in values.items())

    def to_csv(self) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, [column.name for column in fields(Row)], lineterminator="\n")
        writer.writeheader()
        writer.writerows(map(asdict, self.rows))
        return text.getvalue()

    def to_dict(self) -> dict[str, Any]:
        def with_reasons(points: dict[Point, str]) -> list[dict[str, Any]]:
            return [{**asdict(point), "reason": reason} for point, reason in points.items()]

        return {
            "rows": [asdict(row) for row in self.rows],
            "skipped": with_reasons(self.skipped),
            "failed": with_reasons(self.failed),
            "notes": self.notes,
            "interrupted": self.interrupted,
        }

    def __repr__(self) -> str:
        swept = varied([*self.rows, *self.skipped, *self.failed])
        remarks = [self.memory_source(), *self.notes] if self.rows else []
        for word, points in ("Skipped", self.skipped), ("Failed", self.failed):
            by_reason: dict[str, list[str]] = {}
            for point, reason in points.items():
                by_reason.setdefault(reason, []).append(point.describe(swept))
            remarks += [f"{word} {', '.join(names)}: {why}" for why, names in by_reason.items()]
        if self.interrupted:
            remarks.append(f"Interrupted, with {count(len(self.rows), 'row')} done.")
        table = [paragraph(self.fixed_sizes()), "", self._table(), ""] if self.rows else []
        return "\n".join([f"{self.title}.", *table, *map(paragraph, remarks)])

    def _table(self) -> str:
        sizes = [*(name for name in varied(self.rows) if name != "ranks"), "ranks"]
        source = self.rows[0].time_source
        lines = [
            ["", *[""] * len(sizes), source, source, "peak", "parameters", "", "sent"],
            ["part", *sizes, "forward", "backward", "memory", "a rank", "whole", "a rank"],
        ]
        lines += [
            [
                row.part,
                *(str(getattr(row, name) or "-") for name in sizes),
                format_seconds(row.forward_seconds),
                format_seconds(row.backward_seconds),
                _three_digits(row.peak_bytes, "B"),
                _three_digits(row.parameters_per_rank),
                _three_digits(row.parameters),
                _three_digits(row.sent_bytes, "B"),
            ]
            for row in self.rows
        ]
        first, *widths = (max(map(len, column)) for column in zip(*lines))
        return "\n".join(
            "  ".join([part.ljust(first), *map(str.rjust, cells, widths)]) for part, *cells in lines
        )


def _three_digits(number: float, unit: str = "") -> str:
    rounded = float(f"{number:.3g}")
    scales = ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)
    prefix, scale = next((pair for pair in scales if rounded >= pair[1]), ("", 1))
    return f"{rounded / scale:g} {prefix}{unit}".rstrip()
