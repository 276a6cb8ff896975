"""Draw a hang or a mismatch: each rank's last calls, and who waits for whom."""

import os
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from mplearn.tracing import Event
from mplearn.tracing.hang_summary import HangSummary, Lane
from mplearn.viz.diagrams import draw_arrow, write
from mplearn.viz.style import INK, MUTED, Picture, rank_colour, tint
from mplearn.wording import count, format_tensor

_WIDTH, _LANE = 9.0, 0.62  # inches, which are also the axes' units
_LABEL, _EARLIER, _LAST, _GAP = 0.75, 1.35, 2.9, 0.06


def draw_hang(hang: HangSummary) -> Picture:
    columns = max(len(lane.earlier) for lane in hang.lanes)
    left = _LABEL + columns * (_EARLIER + _GAP)  # of the last call
    height = _LANE * len(hang.lanes) + 0.75
    width = min(_WIDTH, left + _LAST + 1.1)
    picture = Picture(width, height, f"{hang.title}, drawn with one row for each rank.")
    axes = picture.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height - 0.45, -0.45))
    picture.set_layout_engine("none")
    axes.set_axis_off()
    axes.text(left, -0.13, hang.title, color=INK, weight="bold", size=10)
    if columns:
        axes.text(_LABEL, -0.13, "earlier calls", color=MUTED, size=9)
    for row, lane in enumerate(hang.lanes):
        _draw_lane(axes, lane, row * _LANE, left)
    _draw_arrows(axes, hang, left + _LAST)
    notes = ["An arrow means “waits for”."] * any(lane.needs for lane in hang.lanes)
    notes += [f"{count(hang.left_out, 'more rank')} not shown."] * bool(hang.left_out)
    axes.text(_LABEL, len(hang.lanes) * _LANE + 0.14, "  ".join(notes), color=MUTED, size=9)
    return picture


def _draw_lane(axes: Axes, lane: Lane, top: float, left: float) -> None:
    colour = rank_colour(lane.rank)
    axes.text(
        _LABEL - _GAP, top + _LANE / 2 - 0.05, f"rank {lane.rank}", ha="right", va="center", size=9
    )
    for place, event in enumerate(lane.earlier):
        lines = [_fit(event.call, 18), _fit(_line(event), 18)]
        x = _LABEL + place * (_EARLIER + _GAP)
        _box(axes, x, top, _EARLIER, lines, facecolor=tint(colour, 0.15))
    if lane.last is None:
        _box(axes, left, top, _LAST, ["returned"], fc="white", ec=MUTED, linestyle="--")
        return
    tensor = format_tensor(lane.last.shape, lane.last.dtype)
    lines = [_fit(lane.last.describe(), 44), _fit(f"{_line(lane.last)}   {tensor}".strip(), 44)]
    _box(axes, left, top, _LAST, lines, facecolor=tint(colour), edgecolor=colour, linewidth=2)


def _box(axes: Axes, left: float, top: float, width: float, lines: list[str], **look: Any) -> None:
    axes.add_patch(Rectangle((left, top), width, _LANE - 0.1, **look))
    centre = left + width / 2, top + _LANE / 2 - 0.05
    write(axes, *centre, "\n".join(lines), size=8.5, parse_math=False)


def _draw_arrows(axes: Axes, hang: HangSummary, right: float) -> None:
    rows = {lane.rank: row for row, lane in enumerate(hang.lanes)}
    for lane in hang.lanes:
        for awaited in [rank for rank in lane.needs if rank in rows][:2]:
            # Arrows leave a box's lower half and arrive at the upper, so that two never coincide.
            start, end = rows[lane.rank] * _LANE + 0.36, rows[awaited] * _LANE + 0.16
            bulge = min(0.9, 0.12 + 0.18 * abs(rows[lane.rank] - rows[awaited]))
            curve = {"connectionstyle": f"arc3,rad={-2 * bulge / (end - start)}", "lw": 1.6}
            draw_arrow(axes, (right, start), (right, end), rank_colour(lane.rank), 12, **curve)


def _line(event: Event) -> str:
    return os.path.basename(str(event.location))


def _fit(text: str, width: int) -> str:
    """Cut in the middle: both ends of a call or of a file's line matter."""
    half = (width - 1) // 2
    return text if len(text) <= width else f"{text[:half]}…{text[-half:]}"
