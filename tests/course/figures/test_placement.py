import pytest

import mplearn
from mplearn.course.figures.placement import draw_balance, draw_stages, draw_turns
from mplearn.parallel.pipeline import partition

NAMES = ["embeddings", *(f"layer{i}" for i in range(6)), "head"]
COSTS = {"parameters": [16, 3, 3, 3, 3, 3, 3, 0], "FLOPs": [0, 2, 2, 2, 2, 2, 2, 10]}


def texts(axes):
    return [text.get_text() for text in axes.texts]


def test_stages_name_every_block_and_boundary():
    picture = draw_stages([NAMES[:3], NAMES[3:5], NAMES[5:]])
    shown = texts(picture.axes[0])
    assert [text for text in shown if text in NAMES] == NAMES
    assert shown.count("activations") == 2 and picture.png()


@pytest.mark.parametrize("devices", [1, 8])
def test_exactly_one_device_works_at_any_time(devices):
    picture = draw_turns(devices)
    bars = [bar for bar in picture.axes[0].patches if not bar.get_hatch()]
    units = [bar.get_x() + unit for bar in bars for unit in range(int(bar.get_width()))]
    assert sorted(units) == list(range(3 * devices))
    assert "Counted, not measured" in picture.description and picture.png()


@pytest.mark.parametrize("stages", [2, 6])
def test_each_pile_is_its_stages_total(stages):
    parts = partition(COSTS["parameters"], stages)
    picture = draw_balance(NAMES, COSTS, parts)
    for axes, values in zip(picture.axes, COSTS.values(), strict=True):
        totals = [float(text) for text in texts(axes) if text not in NAMES]
        assert totals == [sum(values[part.start : part.stop]) for part in parts]
        assert f"{max(totals) * stages / sum(values):.2f} ×" in axes.get_title()
    assert picture.png()


@pytest.mark.parametrize(
    "draw",
    [
        lambda: draw_stages([["a"], []]),
        lambda: draw_turns(9),
        lambda: draw_balance(NAMES, COSTS, [range(3), range(4, 8)]),
        lambda: draw_balance(NAMES, {"short": [1]}, [range(8)]),
    ],
)
def test_bad_arguments(draw):
    with pytest.raises(mplearn.UsageError):
        draw()
