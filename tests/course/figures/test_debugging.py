import pytest

from mplearn.course.figures.debugging import draw_differences, draw_hidden_gap, draw_method


def test_the_method_has_both_paths():
    texts = {text.get_text() for text in draw_method().axes[0].texts}
    assert {"it hangs", "it is wrong"} <= texts


@pytest.mark.parametrize(("ranks", "sharded"), [(1, [2.0, 1.0]), (8, [2.5, 1.0])])
def test_a_gap_of_zero_stays_on_the_log_scale(ranks, sharded):
    picture = draw_hidden_gap([2.0, 1.0], sharded, ranks)
    low, high = picture.axes[1].get_ylim()
    assert all(low < gap < high for gap in picture.axes[1].lines[0].get_ydata())
    assert picture.png()


def test_the_first_wrong_tensor_is_named():
    assert "wrong is b" in draw_differences({"a": 0.0, "b": 0.1, "c": 1.0}, 1e-9).description
    assert "none" in draw_differences({"a": 1e-16}, 1e-9).description
