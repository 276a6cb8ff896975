import dataclasses

import pytest
import torch
import torch.distributed as dist

import mplearn
from mplearn.performance.hardware import A100
from mplearn.viz.html import run_html
from mplearn.viz.timeline import draw_memory_over_time, draw_timeline


def uneven_step():
    x = torch.ones(256 * (dist.get_rank() + 1), 4096, device="meta", requires_grad=True)
    weight = torch.nn.Parameter(torch.ones(4096, 4096, device="meta"))
    (x @ weight).relu().sum().backward()
    dist.all_reduce(weight.grad)


def timeline_of(ranks, fn=uneven_step, hardware="a100"):
    return mplearn.run(fn, ranks, measure=True).timeline(hardware)


def titles(picture):
    return [axes.get_title(loc="left") for axes in picture.axes]


def test_the_bars_cover_the_predicted_times():
    timeline = timeline_of(2)
    picture = draw_timeline(timeline)
    (axes,) = picture.axes
    boxes = [path.get_extents() for bars in axes.collections for path in bars.get_paths()]
    assert axes.get_xlabel() == "predicted time (µs)"
    for rank in range(2):
        above = sum(box.width for box in boxes if rank - 0.5 < box.y0 < rank)
        below = sum(box.width for box in boxes if rank < box.y0 < rank + 0.5)
        assert above == pytest.approx(1e6 * timeline.seconds)
        assert below == pytest.approx(1e6 * timeline.seconds_of("communication")[rank])
    assert titles(picture)[0].startswith("Predicted, not measured")
    assert [text.get_text() for text in axes.texts] == ["all_reduce"] * 2


def test_the_memory_curve_reaches_each_ranks_peak():
    done = mplearn.run(uneven_step, 2, measure=True)
    picture = draw_memory_over_time(done.timeline())
    for axes, used in zip(picture.axes, done.usage, strict=True):
        assert axes.get_ylabel() == "MB"
        assert max(axes.lines[0].get_ydata()) == pytest.approx(used.peak_bytes / 1e6)
    assert "predicted" in picture.get_suptitle()


def test_many_ranks_fit_a_page():
    def step():  # on the CPU, as a kernel on the meta device takes milliseconds of Python
        dist.all_reduce(torch.ones(256 * (dist.get_rank() + 1)).sum())

    timeline = timeline_of(64, step)
    picture = draw_timeline(timeline)
    assert picture.get_figheight() < 12
    assert picture.png().startswith(b"\x89PNG")
    memory = draw_memory_over_time(timeline)
    assert [title.split(":")[0] for title in titles(memory)] == [
        f"rank {r}" for r in (0, 21, 42, 63)
    ]
    assert "4 of 64 ranks shown" in memory.get_suptitle()
    assert titles(draw_memory_over_time(timeline, ranks=[5]))[0].startswith("rank 5:")


def test_like_ranks_share_a_panel_and_an_empty_run_is_drawn():
    timeline = timeline_of(3, lambda: None)
    (title,) = titles(draw_memory_over_time(timeline))
    assert title.startswith("ranks 0-2: peak 0 B")
    assert draw_timeline(timeline).png().startswith(b"\x89PNG")


def test_too_little_memory_is_marked():
    timeline = timeline_of(2, hardware=dataclasses.replace(A100, memory_bytes=1e8))
    assert "would not fit" in titles(draw_timeline(timeline))[0]
    (legend,) = draw_memory_over_time(timeline).legends
    assert "one A100's memory" in [text.get_text() for text in legend.get_texts()]


def test_a_runs_table_has_its_figures_only_when_measured():
    def multiply():
        torch.ones(3, 5) @ torch.ones(5, 7)

    measured, unmeasured = (run_html(mplearn.run(multiply, 2, measure=m)) for m in (True, False))
    assert all(text in measured for text in ("peak memory", "210 FLOP", "284 B"))
    assert "peak memory" not in unmeasured


def test_bad_arguments_are_refused():
    done = mplearn.run(dist.barrier, 2, measure=True)
    for draw in (draw_timeline, draw_memory_over_time):
        with pytest.raises(mplearn.UsageError, match=r"run\.timeline\(\)"):
            draw(done)
    for ranks in ([2], [], 1, ["0"]):
        with pytest.raises(mplearn.UsageError, match="from 0 to 1"):
            draw_memory_over_time(done.timeline(), ranks)
