"""Lesson 08's figures: the phases of 1F1B, and the activations that each schedule holds."""

import itertools
from collections.abc import Mapping, Sequence

from matplotlib.patches import Rectangle

from mplearn.errors import UsageError
from mplearn.parallel.pipeline import build_schedule, time_schedule
from mplearn.viz.style import INK, MUTED, Picture, as_chart, rank_colour, tint

_MOST_RANKS, _MOST_MICROBATCHES = 6, 10  # beyond these, the labels do not fit
_PHASES = {"warm-up": "#FFFFFF", "steady": "#D9D9D9", "cool-down": "#555555"}
_MARKERS = "os^vD<"


def draw_phases(ranks: int, microbatches: int) -> Picture:
    """Each rank's 1F1B steps in order, with no time axis, and what it holds after each."""
    if not (1 <= ranks <= _MOST_RANKS and 1 <= microbatches <= _MOST_MICROBATCHES):
        raise UsageError(
            f"draw_phases takes 1 to {_MOST_RANKS} ranks and 1 to {_MOST_MICROBATCHES} microbatches."
        )
    schedule = build_schedule("1f1b", ranks, microbatches)
    peaks = time_schedule(schedule).peak_microbatches
    description = f"The warm-up, steady phase and cool-down of 1F1B on each of {ranks} ranks."
    picture = Picture(9, 0.8 + 0.62 * ranks, description)
    axes = picture.subplots()
    for rank, steps in enumerate(schedule.steps):
        warm_up = min(ranks - 1 - rank, microbatches)
        phases = ["warm-up"] * warm_up + ["steady"] * (len(steps) - 2 * warm_up)
        phases += ["cool-down"] * warm_up
        held = itertools.accumulate(1 if step.kind == "F" else -1 for step in steps)
        for place, (step, phase, count) in enumerate(zip(steps, phases, held)):
            box = Rectangle((place, rank), 1, 0.52, facecolor=_PHASES[phase], edgecolor=MUTED)
            axes.add_patch(box)
            label = axes.text(place + 0.5, rank + 0.28, schedule.label(step, rank), size=9)
            label.set(ha="center", va="center", color="white" if phase == "cool-down" else INK)
            number = axes.text(place + 0.5, rank + 0.71, str(count), ha="center", va="center")
            number.set(size=9, color=INK, weight="bold" if count == peaks[rank] else "normal")
    axes.set(xlim=(-0.1, 2 * microbatches + 0.1), ylim=(ranks - 0.1, -0.05), xticks=[])
    axes.set_yticks([rank + 0.27 for rank in range(ranks)], [f"rank {r}" for r in range(ranks)])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_title("Each rank's steps in order, and below each the microbatches then held", size=10)
    picture.legend_below({name: {"fc": fill, "ec": MUTED} for name, fill in _PHASES.items()})
    return picture


def draw_activations(
    microbatches: Sequence[int],
    predicted: Mapping[str, Sequence[Sequence[float]]],
    measured: Mapping[str, Sequence[Sequence[float]]],
) -> Picture:
    """A panel for each schedule. `measured[name][k][rank]` is bytes, with `microbatches[k]`."""
    tables = [*predicted.values(), *measured.values()]
    fits = predicted.keys() == measured.keys() and all(len(t) == len(microbatches) for t in tables)
    if not tables or not microbatches or not fits:
        raise UsageError("Give the same schedules twice, each with a row for every count.")
    picture = Picture(9, 3.5, "Each rank's saved activations, against the number of microbatches.")
    panels = picture.subplots(1, len(measured), sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, measured):
        as_chart(axes, "microbatches, all of one size", "").set_title(name, size=11)
        for rank, pair in enumerate(zip(zip(*predicted[name]), zip(*measured[name]))):
            line, marks = ([value / 1e6 for value in values] for values in pair)
            colour, marker = rank_colour(rank), _MARKERS[rank % len(_MARKERS)]
            axes.plot(microbatches, line, color=tint(colour, 0.6), linewidth=1.3, zorder=1)
            (dots,) = axes.plot(microbatches, marks, marker, color=colour, label=f"rank {rank}")
            dots.set(markerfacecolor="none", markersize=max(4, 10 - 1.5 * rank))
        axes.set_xticks(microbatches)
    panels[0].set(ylabel="saved for backward, MB", ylim=(0, None))
    panels[-1].legend(title="lines predicted, marks measured", framealpha=1, ncols=2)
    return picture
