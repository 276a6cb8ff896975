import pytest

from mplearn.course.figures.bubbles import draw_placements, draw_tradeoffs
from mplearn.parallel.pipeline import build_schedule, time_schedule

NAMES = "1f1b", "interleaved", "zb-h1", "zb-v"


def test_placements_count_the_sends_between_ranks():
    picture = draw_placements({name: build_schedule(name, 3, 6) for name in NAMES})
    assert [axes.get_title().split()[1] for axes in picture.axes] == ["2", "5", "2", "4"]


@pytest.mark.parametrize(("ranks", "microbatches", "chunks"), [(2, 64, 2), (16, 4, 6)])
def test_tradeoffs_at_the_ends_of_the_sliders(ranks, microbatches, chunks):
    bubbles, held = {}, {}
    for name in NAMES:
        schedule = build_schedule(name, ranks, microbatches, chunks if name[0] == "i" else None)
        timings = [time_schedule(schedule, comm=delay) for delay in (0, 0.5)]
        bubbles[name], held[name] = [t.bubble for t in timings], max(timings[0].peak_microbatches)
    picture = draw_tradeoffs([0, 0.5], bubbles, held)
    lines, bars = picture.axes
    assert {line.get_label(): list(line.get_ydata()) for line in lines.lines} == bubbles
    assert [bar.get_width() for bar in bars.patches] == list(held.values())
    assert picture.png()
