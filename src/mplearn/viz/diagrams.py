"""What diagrams are drawn with: a blank sheet, text, arrows and matrices."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch, Rectangle

from mplearn.viz.style import INK

Point = tuple[float, float]


def as_diagram(axes: Axes) -> Axes:
    """A blank sheet with square units, on which y grows downwards, as a matrix's rows do."""
    axes.set_aspect("equal")
    axes.set_axis_off()
    axes.invert_yaxis()
    return axes


def write(axes: Axes, x: float, y: float, text: str, **style: Any) -> None:
    """Text in ink, centred on the point, unless `style` says otherwise."""
    axes.text(x, y, text, **{"ha": "center", "va": "center", "color": INK, **style})


def draw_arrow(
    axes: Axes, tail: Point, head: Point, colour: str, size: float, **style: Any
) -> None:
    axes.add_patch(
        FancyArrowPatch(tail, head, arrowstyle="-|>", mutation_scale=size, color=colour, **style)
    )


def draw_cells(
    axes: Axes,
    left: float,
    top: float,
    fills: Sequence[Sequence[str]],
    texts: Sequence[Sequence[str]] | None = None,
    cell: tuple[float, float] = (1.0, 1.0),
    font_size: float = 10,
) -> None:
    """A matrix on a diagram: `fills[row][column]` colours each cell, and `texts` labels it."""
    width, height = cell
    for row, colours in enumerate(fills):
        for column, colour in enumerate(colours):
            x, y = left + column * width, top + row * height
            # Several times quicker than `add_patch`, which traces each outline to find its limits.
            axes.add_artist(Rectangle((x, y), width, height, facecolor=colour, edgecolor="white"))
            axes.update_datalim([(x, y), (x + width, y + height)])
            if texts is not None:
                write(axes, x + width / 2, y + height / 2, texts[row][column], size=font_size)
    axes.autoscale_view()
