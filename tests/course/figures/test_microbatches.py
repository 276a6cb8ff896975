import pytest

from mplearn import UsageError
from mplearn.course.figures.microbatches import draw_activations, draw_phases
from mplearn.parallel.pipeline import build_schedule, time_schedule
from mplearn.viz.schedules import draw_schedule


def test_phases_show_the_steps_and_what_is_held():
    texts = [text.get_text() for text in draw_phases(2, 2).axes[0].texts]
    assert texts[0::2] == ["F0", "F1", "BW0", "BW1", "F0", "BW0", "F1", "BW1"]
    assert "".join(texts[1::2]) == "12101010"


@pytest.mark.parametrize(("ranks", "microbatches"), [(1, 1), (6, 1), (6, 10)])
def test_phases_at_the_ends_of_their_range(ranks, microbatches):
    assert len(draw_phases(ranks, microbatches).axes[0].patches) == 2 * ranks * microbatches


def test_activations_are_drawn_in_megabytes():
    picture = draw_activations([1, 2], {"a": [[1e6], [2e6]]}, {"a": [[1e6], [3e6]]})
    assert [list(line.get_ydata()) for line in picture.axes[0].lines] == [[1, 2], [1, 3]]
    assert picture.png()


@pytest.mark.parametrize("name", ["gpipe", "1f1b"])
@pytest.mark.parametrize(("p", "m"), [(2, 1), (2, 32), (8, 1), (8, 32)])
def test_the_lessons_widget_at_the_ends_of_its_range(name, p, m):
    picture = draw_schedule(time_schedule(build_schedule(name, p, m)), memory=True)
    assert f"makespan {3 * (m + p - 1)}," in picture.description


def test_bad_arguments_are_refused():
    with pytest.raises(UsageError, match="1 to 6 ranks"):
        draw_phases(7, 1)
    with pytest.raises(UsageError, match="a row for every count"):
        draw_activations([1, 2], {"a": [[1]]}, {"a": [[1]]})
