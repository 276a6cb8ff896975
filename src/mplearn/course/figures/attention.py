"""Lesson 05's figures: heads on ranks, a fused matrix, masks, a layer, and overlap."""

import itertools
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor

from mplearn.errors import UsageError
from mplearn.performance import Timeline
from mplearn.viz.diagrams import as_diagram, draw_cells, write
from mplearn.viz.style import INK, MUTED, WHOLE, Picture, rank_colour, tint
from mplearn.viz.timeline import LOOKS

CUTS = ("each section", "one block")
_MOST_RANKS, _MOST_HEADS = 4, 12
_LANE = 2.0  # the height of one rank's strip of a diagram
_LOOKS: dict[str, dict[str, str]] = {
    "compute": {"facecolor": "#0B5D94", "edgecolor": "#0B5D94"},
    "waiting": LOOKS["waiting"],
    "communication": LOOKS["communication"],
}


def draw_heads(ranks: int = 3, heads: int = 6) -> Picture:
    """Each rank takes its own heads from the input to one term of the output."""
    _check_heads(heads, heads, ranks)
    description = f"{heads} heads on {ranks} ranks, which meet only to sum the output's terms."
    picture = Picture(9, 0.9 + 0.92 * ranks, description)
    axes = as_diagram(picture.subplots())
    each, bottom = heads // ranks, (ranks - 0.5) * _LANE
    columns = [  # centre, width, heading, layout
        (0.0, 1.0, "", "replicated"),
        (3.3, 3.2, "column layer", "sharded"),
        (7.6, 3.4, "attention", "sharded"),
        (11.6, 2.6, "row layer", "partial"),
        (16.6, 1.0, "", "replicated"),
    ]
    for centre, _, heading, layout in columns:
        write(axes, centre, -_LANE / 2 - 0.2, heading)
        write(axes, centre, bottom + 0.1, layout, color=MUTED)
    for rank in range(ranks):
        y, first = rank * _LANE, rank * each
        own = f"head {first}" if each == 1 else f"heads {first}–{first + each - 1}"
        texts = (
            "$x$",
            f"$q, k, v$\nof {own}",
            f"softmax, mix\nin {own}",
            f"$z_{rank}\\,O_{rank}$",
            "$y$",
        )
        for (centre, width, _, layout), text in zip(columns, texts):
            colour = WHOLE if layout == "replicated" else rank_colour(rank)
            _box(axes, centre, y, width, text, colour)
        spans = sorted([(c - w / 2, c + w / 2) for c, w, *_ in columns] + [(14.1, 14.9)])
        for (_, start), (end, _) in itertools.pairwise(spans):
            _arrow(axes, (start, y), (end, y))
        write(axes, -1.6, y, f"rank {rank}")
        if rank:
            write(axes, 11.6, y - _LANE / 2, "+", size=14)
    _bar(axes, 14.5, -0.65, (ranks - 1) * _LANE + 1.3, "all-reduce")
    axes.set(xlim=(-2.5, 17.3), ylim=(bottom + 0.5, -_LANE / 2 - 0.6))
    return picture


def draw_fused(heads: int, key_heads: int, ranks: int, cut: str = CUTS[0]) -> Picture:
    """The heads of a fused matrix that each rank gets, and what its forward takes them to be."""
    _check_heads(heads, key_heads, ranks)
    if cut not in CUTS:
        raise UsageError(f"cut must be one of {list(CUTS)}, not {cut!r}.")
    counts = {"q": heads, "k": key_heads, "v": key_heads}
    sections = [[f"{part}{i}" for i in range(count)] for part, count in counts.items()]
    whole = [name for section in sections for name in section]
    due = [[name for s in sections for name in _share(s, r, ranks)] for r in range(ranks)]
    held = due if cut == CUTS[0] else [_share(whole, r, ranks) for r in range(ranks)]
    misread = sum(a != b for got, wanted in zip(held, due) for a, b in zip(got, wanted))
    verdict = (
        f"{misread} of {len(whole)} are misread (×)"
        if misread
        else "every head is read as what it is"
    )
    picture = Picture(9, 2.6, f"A fused matrix on {ranks} ranks, cutting {cut}: {verdict}.")
    axes = picture.subplots()
    axes.set_axis_off()
    size, each = min(10, 250 / len(whole)), len(whole) // ranks
    owners = {name: rank for rank, names in enumerate(held) for name in names}
    left = 0.0
    for part, section in zip("QKV", sections):
        fills = [tint(rank_colour(owners[name])) for name in section]
        draw_cells(axes, left, 0, [fills], [section], font_size=size)
        write(axes, left + len(section) / 2, -0.35, part)
        left += len(section) + 0.4
    for rank in range(ranks):
        left = rank * (each + 0.8 / max(1, ranks - 1))
        draw_cells(axes, left, 2, [[tint(rank_colour(rank))] * each], [held[rank]], font_size=size)
        write(axes, left + each / 2, 1.65, f"rank {rank}")
        for place, (got, wanted) in enumerate(zip(held[rank], due[rank])):
            write(axes, left + place + 0.5, 3.35, wanted, color=MUTED, size=size)
            write(axes, left + place + 0.5, 3.85, "×" * (got != wanted))
    for y, text in (0.5, "the whole"), (2.5, "a rank holds"), (3.35, "and reads it as"):
        write(axes, -0.3, y, text, ha="right")
    axes.set(xlim=(-0.1, len(whole) + 0.9), ylim=(4.2, -0.7))
    axes.set_title(f"Cutting {cut}: {verdict}", loc="left", size=11)
    return picture


def draw_attention_mask(words: Sequence[str], mask: Tensor, positions: Tensor) -> Picture:
    """Which keys each query of one sequence may see, with each token's position."""
    if mask.shape != (len(words),) * 2 or positions.shape != (len(words),):
        raise UsageError(
            f"Give one sequence's mask [s, s] and positions [s], for s = {len(words)}."
        )
    picture = Picture(5, 3.7, "An attention mask: each token sees its own document, up to itself.")
    axes = picture.subplots()
    axes.pcolormesh(mask.float(), cmap="gray_r", vmin=-0.15, vmax=1.8, ec="white")
    middles = [place + 0.5 for place in range(len(words))]
    axes.set_xticks(middles, words, rotation=45)
    axes.set_yticks(middles, [f"{word}  {int(place)}" for word, place in zip(words, positions)])
    axes.set(xlabel="key (dark: may be seen)", ylabel="query, and its position", aspect="equal")
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    return picture


def draw_layer() -> Picture:
    """Half a transformer layer on two ranks: a pair, with replicated work round it."""
    picture = Picture(9, 3.3, "Half a layer: only the pair is sharded, and the rest is replicated.")
    axes = as_diagram(picture.subplots())
    steps = [
        (0, 0.9, "$x$"),
        (2.1, 1.5, "norm"),
        (8.1, 5.2, "column → heads → row\nor column → GELU → row"),
    ]
    steps += [(14.3, 2.0, "dropout"), (16.7, 0.9, "+")]
    spans = sorted([(c - w / 2, c + w / 2) for c, w, _ in steps] + [(3.8, 4.6), (11.6, 12.4)])
    for rank, (y, side) in enumerate([(0, -1), (2.2, 1)]):
        for centre, width, text in steps:
            _box(axes, centre, y, width, text, rank_colour(rank) if "→" in text else WHOLE)
        for (_, start), (end, _) in itertools.pairwise([*spans, (18.0, 18.0)]):
            _arrow(axes, (start, y), (end, y))
        edge, detour = y + 0.65 * side, y + 1.4 * side
        axes.plot([0, 0, 16.7], [edge, detour, detour], color=MUTED, linewidth=1)
        _arrow(axes, (16.7, detour), (16.7, edge))
        write(axes, 14.3, detour + 0.3 * side, "residual", color=MUTED)
        write(axes, -1.5, y, f"rank {rank}")
    _bar(axes, 4.2, -0.9, 4.0, "all-reduce backward")
    _bar(axes, 12.0, -0.9, 4.0, "all-reduce forward")
    for centre, text in (1.2, "replicated"), (8.1, "sharded"), (15.3, "replicated"):
        write(axes, centre, 1.1, text, color=MUTED)
    axes.set(xlim=(-2.4, 18.1), ylim=(4.3, -2.1))
    return picture


def draw_dropout(outputs: Mapping[str, Sequence[Tensor]]) -> Picture:
    """For each named stream, every rank's [tokens, features] tensor after dropout."""
    if not outputs or any(not ys or any(y.dim() != 2 for y in ys) for ys in outputs.values()):
        raise UsageError("Give each stream's name, with a [tokens, features] tensor for each rank.")
    picture = Picture(8, 1.5 * len(outputs), "Each rank's dropout mask. A cross marks a zero.")
    for axes, (name, ys) in zip(
        picture.subplots(len(outputs), squeeze=False)[:, 0], outputs.items()
    ):
        as_diagram(axes).set_title(f"{name} (× is dropped)", loc="left", size=11)
        for rank, y in enumerate(ys):
            left, rows = rank * (y.size(1) + 1), y.tolist()
            fills = [[tint(rank_colour(rank), 0.5 if v else 0.1) for v in row] for row in rows]
            draw_cells(axes, left, 0, fills, [["" if v else "×" for v in row] for row in rows])
            write(axes, left + y.size(1) / 2, len(y) + 0.6, f"rank {rank}")
    return picture


def draw_overlap(timelines: Mapping[str, Timeline]) -> Picture:
    """Rank 0 of each named timeline, on one axis of time."""
    if not timelines or not all(isinstance(t, Timeline) for t in timelines.values()):
        raise UsageError('Give timelines by name, as in {"before": run.timeline()}.')
    totals = {name: f"{1e3 * timeline.seconds:.2f} ms" for name, timeline in timelines.items()}
    description = "Predicted: " + "; ".join(f"{name} {total}" for name, total in totals.items())
    picture = Picture(9, 1.4 + 0.8 * len(timelines), description + ".")
    axes = picture.subplots()
    for row, timeline in enumerate(timelines.values()):
        for kind, look in _LOOKS.items():
            spans = [span for span in timeline.spans[0] if span.kind == kind]
            bars = [(1e3 * span.start, 1e3 * (span.end - span.start)) for span in spans]
            lane = (row + 0.08, 0.26) if kind == "communication" else (row - 0.36, 0.4)
            axes.broken_barh(bars, lane, linewidth=0.5, **look)  # type: ignore[arg-type]
    axes.set_yticks(range(len(totals)), [f"{name}\n{total}" for name, total in totals.items()])
    axes.set(xlim=(0, None), ylim=(len(totals) - 0.5, -0.5), xlabel="predicted time (ms)")
    axes.spines[["top", "right", "left"]].set_visible(False)
    first = next(iter(timelines.values()))
    machines = "one machine" if first.nodes == 1 else f"{first.nodes} machines"
    title = f"Rank 0 of {len(first.spans)} {first.hardware.name} GPUs in {machines}"
    axes.set_title(title, loc="left", size=11)
    picture.legend_below(_LOOKS)
    return picture


def _check_heads(heads: int, key_heads: int, ranks: int) -> None:
    if not 1 <= ranks <= _MOST_RANKS or not 1 <= key_heads <= heads <= _MOST_HEADS:
        raise UsageError(f"There is room for 1 to {_MOST_RANKS} ranks and {_MOST_HEADS} heads.")
    if heads % key_heads or key_heads % ranks:
        raise UsageError(
            f"The ranks ({ranks}) must divide the key heads ({key_heads}), and those the heads "
            f"({heads})."
        )


def _share(names: list[str], rank: int, ranks: int) -> list[str]:
    return names[rank * len(names) // ranks : (rank + 1) * len(names) // ranks]


def _box(axes: Axes, x: float, y: float, width: float, text: str, colour: str) -> None:
    axes.add_patch(Rectangle((x - width / 2, y - 0.65), width, 1.3, fc=tint(colour), ec=colour))
    write(axes, x, y, text)


def _bar(axes: Axes, x: float, top: float, height: float, text: str) -> None:
    axes.add_patch(Rectangle((x - 0.4, top), 0.8, height, color=INK))
    write(axes, x, top + height / 2, text, rotation=90, color="white")


def _arrow(axes: Axes, start: tuple[float, float], end: tuple[float, float]) -> None:
    axes.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": MUTED, "shrinkA": 0})
