"""The look that every figure shares: one colour for each rank, on a white page in any theme."""

import io
from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mplearn.wording import format_bytes

# Okabe and Ito's palette, which colour-blind readers can tell apart. Label ranks all the same.
_RANK_COLOURS = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#56B4E9",
    "#D55E00",
    "#B8A800",
    "#7F5FBF",
)
INK = "#222222"
MUTED = "#666666"
WHOLE = "#8C8C8C"  # what belongs to no one rank: a replicated tensor, or the one-device reference

_SCREEN_DPI, _SHARPNESS = 96, 1.5


def rank_colour(rank: int) -> str:
    return _RANK_COLOURS[rank % len(_RANK_COLOURS)]


def tint(colour: str, strength: float = 0.3) -> str:
    """The colour thinned with white, as a background for text."""
    red, green, blue = (1 - strength * (1 - channel) for channel in to_rgb(colour))
    return to_hex((red, green, blue))


def byte_unit(size: float) -> tuple[str, float]:
    """The unit that `format_bytes` uses for this size, and its bytes."""
    unit = format_bytes(size).split()[1]
    return unit, 1000.0 ** ["B", "kB", "MB", "GB", "TB"].index(unit)


class Picture(Figure):
    """A matplotlib figure that shows itself in a notebook, without pyplot and its global state."""

    def __init__(self, width: float, height: float, description: str) -> None:
        """The size is in inches; 9 fills a notebook's width. `description` is the alt text."""
        super().__init__(figsize=(width, height), facecolor="white", layout="constrained")
        self.description = description

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(
            buffer, format="png", dpi=_SCREEN_DPI * _SHARPNESS, metadata={"Software": None}
        )
        return buffer.getvalue()

    def screen_width(self) -> int:
        return round(self.get_figwidth() * _SCREEN_DPI)

    def legend_below(self, looks: Mapping[str, Mapping[str, Any]], **style: Any) -> None:
        """One row of swatches: a label for each look, which holds a patch's properties."""
        handles = [Patch(label=label, **look) for label, look in looks.items()]
        self.legend(
            handles=handles, loc="outside lower center", ncols=len(handles), frameon=False, **style
        )

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        data = {"image/png": self.png(), "text/plain": self.description}
        return data, {"image/png": {"width": self.screen_width(), "alt": self.description}}


def as_chart(axes: Axes, x_label: str, y_label: str) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.grid(axis="y", color="#E5E5E5")
    return axes
