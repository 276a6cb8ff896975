"""A predicted timeline, and memory along it."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes

from mplearn.errors import UsageError
from mplearn.performance import Timeline
from mplearn.performance.spans import Sample, Span
from mplearn.performance.timeline import time_unit
from mplearn.viz.diagrams import write
from mplearn.viz.style import INK, MUTED, Picture, as_chart, byte_unit, tint
from mplearn.wording import format_bytes, format_ranks

# Each differs from the others in lightness, hatching or lane, so that it reads in grey too.
LOOKS: dict[str, dict[str, Any]] = {
    "forward": {"facecolor": "#9FD0EE"},
    "backward": {"facecolor": "#0B5D94"},
    "waiting": {"facecolor": "white", "edgecolor": "#8C8C8C", "hatch": "////"},
    "communication": {"facecolor": "#E69F00", "edgecolor": "#5C3F00"},
}
LEGEND = {
    name + " (a rank's lower row)" * (name == "communication"): look for name, look in LOOKS.items()
}
_LANES = {"communication": (0.14, 0.26)}  # the top and the height, from the middle of a rank's row
_COMPUTE_LANE = (-0.4, 0.5)
_ABOUT_STREAMS = "Each stream has its own line of kernels. The default stream is at the top."
_LABELLED_RANKS = 8  # beyond this, a lane is too thin for the calls' names
_LETTERS_ACROSS = 135  # how many letters of a call's name would fill the chart's width
_MOST_PANELS, _PANELS_UNASKED = 8, 4


def draw_timeline(timeline: Timeline) -> Picture:
    """A row for each rank: its compute and waiting above, its communication below."""
    _check(timeline, "draw_timeline")
    ranks, total = len(timeline.spans), timeline.seconds
    unit, scale = time_unit(total)
    has_streams = any(span.stream for spans in timeline.spans for span in spans)
    remarks = [*timeline.notes, *[_ABOUT_STREAMS] * has_streams]
    notes = "\n".join(textwrap.fill(note, 120) for note in remarks)
    height = 1.4 + min(0.55 * ranks, 3.4 + 0.1 * ranks, 10) + 0.17 * len(notes.splitlines())
    picture = Picture(9, height, f"{timeline.summary()}. Each rank's compute and communication.")
    axes = picture.add_subplot()
    for rank, spans in enumerate(timeline.spans):
        draw_rank(axes, rank, spans, scale, outline=0.5 if ranks <= 16 else 0)
        if ranks <= _LABELLED_RANKS:
            _name_calls(axes, rank, spans, total, scale)
    for node in range(1, timeline.nodes):
        axes.axhline(node * ranks / timeline.nodes - 0.5, color=INK, linewidth=0.7, linestyle="--")
    axes.set(
        xlim=(0, total / scale or 1),
        ylim=(ranks - 0.5, -0.5),
        yticks=range(0, ranks, 2 ** max(0, math.ceil(math.log2(ranks / 16)))),
        xlabel=f"predicted time ({unit})",
        ylabel="rank (dashed lines separate nodes)" if timeline.nodes > 1 and ranks > 4 else "rank",
    )
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_title(f"{timeline.summary()}\n{notes}".strip(), size=10, loc="left", color=INK)
    picture.legend_below(LEGEND)
    return picture


def draw_memory_over_time(timeline: Timeline, ranks: Iterable[int] | None = None) -> Picture:
    """Live memory, and the saved activations within it, in a panel for each of `ranks`.

    By default, ranks with the same memory use share a panel. At most four panels are then drawn,
    from the highest peak to the lowest.
    """
    _check(timeline, "draw_memory_over_time")
    panels = _similar_ranks(timeline) if ranks is None else [[r] for r in _chosen(timeline, ranks)]
    highest = max(_peak(timeline.memory[panel[0]]).live for panel in panels)
    size_unit, size_scale = byte_unit(highest)
    unit, scale = time_unit(timeline.seconds)
    description = f"Memory over predicted time. The highest peak is {format_bytes(highest)}."
    picture = Picture(9, 1.9 + 1.35 * len(panels), description)
    grid = picture.subplots(len(panels), sharex=True, sharey=True, squeeze=False)
    for axes, panel in zip(grid[:, 0], panels):
        samples = timeline.memory[panel[0]]
        as_chart(axes, "", size_unit)
        _draw_levels(axes, samples, timeline.seconds, scale, size_scale)
        title = (
            f"{format_ranks(panel)}: peak {format_bytes(_peak(samples).live)}, saved activations "
            f"up to {format_bytes(max(sample.saved for sample in samples))}"
        )
        if any(timeline.memory[rank] != samples for rank in panel):
            title += f" (timed as on rank {panel[0]})"
        axes.set_title(title, size=10, loc="left", color=INK)
        if (capacity := timeline.hardware.memory_bytes) <= highest:
            label = f"one {timeline.hardware.name}'s memory"
            axes.axhline(capacity / size_scale, color=INK, linestyle="--", label=label)
    axes.set(
        xlim=(0, timeline.seconds / scale or 1),
        ylim=(0, 1.15 * highest / size_scale or 1),
        xlabel=f"predicted time ({unit})",
    )
    shown, world = sum(map(len, panels)), len(timeline.memory)
    left_out = f"; {shown} of {world} ranks shown" if shown < world else ""
    title = f"Counted memory over predicted time, on {timeline.hardware.name} GPUs{left_out}"
    picture.suptitle(title, size=10, x=0.01, ha="left", color=MUTED)
    handles, _ = axes.get_legend_handles_labels()
    picture.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    return picture


def _check(timeline: object, function: str) -> None:
    if not isinstance(timeline, Timeline):
        raise UsageError(
            f"Expected a timeline, as in {function}(run.timeline()), not a {type(timeline).__name__}."
        )


def draw_rank(axes: Axes, rank: int, spans: Sequence[Span], scale: float, outline: float) -> None:
    """Streams divide the compute lane among them, with the default stream at the top."""
    streams = sorted({0, *(span.stream for span in spans)})
    for place, stream in enumerate(streams):
        own = [span for span in spans if span.stream == stream]
        looks = [span.phase if span.kind == "compute" else span.kind for span in own]
        for look, bars in bars_by_look(own, looks, scale).items():
            top, thickness = _LANES.get(look, _COMPUTE_LANE)
            if look in ("forward", "backward"):
                top, thickness = top + thickness * place / len(streams), thickness / len(streams)
            axes.broken_barh(bars, (rank + top, thickness), linewidth=outline, **LOOKS[look])


def bars_by_look(
    spans: Sequence[Span], looks: Iterable[str], scale: float
) -> dict[str, list[tuple[float, float]]]:
    """Starts and lengths. Kernels that follow one another make one bar; calls do not."""
    edges: dict[str, list[list[float]]] = {}
    for span, look in zip(spans, looks):
        bars = edges.setdefault(look, [])
        if bars and bars[-1][1] == span.start and span.kind != "communication":
            bars[-1][1] = span.end
        else:
            bars.append([span.start, span.end])
    return {
        look: [(start / scale, (end - start) / scale) for start, end in bars]
        for look, bars in edges.items()
    }


def _name_calls(axes: Axes, rank: int, spans: Sequence[Span], total: float, scale: float) -> None:
    top, thickness = _LANES["communication"]
    taken_until = 0.0  # the P2P calls of one batch overlap
    for span in spans:
        fits = (span.end - span.start) / total * _LETTERS_ACROSS > len(span.name)
        if span.kind == "communication" and fits and span.start >= taken_until:
            middle = (span.start + span.end) / 2 / scale, rank + top + thickness / 2
            write(axes, *middle, span.name, size=7)
            taken_until = span.end


def _peak(samples: Sequence[Sample]) -> Sample:
    return max(samples, key=lambda sample: sample.live)


def _similar_ranks(timeline: Timeline) -> list[list[int]]:
    alike: dict[tuple[tuple[int, int], ...], list[int]] = {}
    for rank, samples in enumerate(timeline.memory):
        alike.setdefault(tuple((live, saved) for _, live, saved in samples), []).append(rank)
    groups = sorted(alike.values(), key=lambda ranks: -_peak(timeline.memory[ranks[0]]).live)
    if len(groups) > _PANELS_UNASKED:
        step = (len(groups) - 1) / (_PANELS_UNASKED - 1)
        groups = [groups[round(place * step)] for place in range(_PANELS_UNASKED)]
    return sorted(groups)


def _chosen(timeline: Timeline, ranks: Iterable[int]) -> list[int]:
    chosen = list(ranks) if isinstance(ranks, Iterable) else []
    world = len(timeline.memory)
    known = all(isinstance(rank, int) and 0 <= rank < world for rank in chosen)
    if not known or not 1 <= len(chosen) <= _MOST_PANELS:
        raise UsageError(
            f"ranks must list 1 to {_MOST_PANELS} ranks from 0 to {world - 1}, not {ranks!r:.50}."
        )
    return chosen


def _draw_levels(
    axes: Axes, samples: Sequence[Sample], end: float, scale: float, size_scale: float
) -> None:
    held = [*samples, samples[-1]._replace(time=end)]
    times = [sample.time / scale for sample in held]
    live = [sample.live / size_scale for sample in held]
    saved = [sample.saved / size_scale for sample in held]
    axes.fill_between(times, live, step="post", facecolor="#EEEEEE")
    axes.step(times, live, where="post", color=INK, linewidth=1.1, label="live")
    axes.fill_between(
        times,
        saved,
        step="post",
        facecolor=tint("#0072B2", 0.35),
        edgecolor="#0072B2",
        linewidth=0.6,
        hatch="\\\\\\",
        label="saved activations",
    )
    peak = _peak(samples)
    point = peak.time / scale, peak.live / size_scale
    axes.plot(*point, "o", color="#D55E00", markersize=5, clip_on=False, label="peak")
