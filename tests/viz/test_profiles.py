import pytest

from mplearn import UsageError
from mplearn.profiling import profile
from mplearn.profiling.profiles import Profile
from mplearn.viz.profiles import draw_profile


def test_the_longest_list_is_the_x_axis_and_the_others_are_lines():
    result = profile("mlp", ranks=[1, 2], batch=[4, 1, 2])
    forward, *_, sent = draw_profile(result).get_axes()
    assert (forward.get_title(), forward.get_xlabel()) == ("predicted forward", "batch")
    assert [line.get_label() for line in sent.lines] == ["ranks 1", "ranks 2"]
    megabytes = [2 * batch * 1024 * 768 * 2 / 1e6 for batch in (1, 2, 4)]
    assert list(sent.lines[1].get_ydata()) == pytest.approx(megabytes)


def test_one_point_is_drawn_and_none_is_refused():
    assert draw_profile(profile("mlp", ranks=1)).png().startswith(b"\x89PNG")
    with pytest.raises(UsageError, match="no rows"):
        draw_profile(Profile("Nothing"))
