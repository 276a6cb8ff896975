import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from matplotlib.colors import to_hex
from matplotlib.patches import Rectangle

import mplearn
from mplearn.course.figures.collectives import draw_collectives, draw_ring_steps
from mplearn.viz.style import WHOLE, rank_colour, tint

OWNERS = {tint(rank_colour(rank), 0.4): rank for rank in range(8)} | {tint(WHOLE, 0.4): None}


def cells(picture):
    """Each number drawn, in order, with the ranks whose colours lie behind it."""
    axes = picture.axes[0]
    stripes = [p for p in axes.patches if isinstance(p, Rectangle) and p.get_facecolor()[3]]
    centres = np.array([stripe.get_center() for stripe in stripes])
    return [
        (
            float(text.get_text()),
            [
                OWNERS[to_hex(stripes[behind].get_facecolor())]
                for behind in np.flatnonzero(abs(centres - text.get_position()).max(1) < 0.5)
            ],
        )
        for text in axes.texts
        if text.get_text().isdigit()
    ]


def numbers(rank, n):
    return 10 * rank + torch.arange(1.0, n + 1)


def test_a_number_keeps_the_colour_of_its_first_rank():
    def transpose():
        x, received = numbers(dist.get_rank(), 2), torch.empty(2)
        dist.all_to_all_single(received, x)
        return x, received

    picture = draw_collectives({"all_to_all": mplearn.run(transpose, 2).results})
    assert cells(picture)[4:] == [(1, [0]), (11, [1]), (2, [0]), (12, [1])]
    assert "end with 1 11 | 2 12" in picture.description


def test_a_sum_is_striped_even_where_it_equals_a_term():
    results = [(numbers(0, 2), torch.tensor([12.0])), (numbers(1, 2), torch.tensor([14.0]))]
    assert cells(draw_collectives({"sum": results}))[3:] == [(12, [1]), (12, [0, 1]), (14, [0, 1])]


def test_a_number_of_unknown_origin_is_grey():
    picture = draw_collectives({"odd": [(numbers(0, 2), torch.tensor([99.0])), (None, None)]})
    assert cells(picture)[-1] == (99, [None])
    assert "99 | nothing" in picture.description


@pytest.mark.parametrize("n", [2, 3, 4])
def test_the_ring_scatters_the_sums_and_then_shares_them(n):
    terms = [numbers(rank, n) for rank in range(n)]
    drawn = cells(draw_ring_steps(terms))
    panels = [drawn[start : start + n * n] for start in range(0, len(drawn), n * n)]
    finished = [(total, list(range(n))) for total in sum(terms).tolist()]
    assert len(panels) == 2 * n
    assert panels[n - 1][:: n + 1] == finished
    assert panels[-1] == finished * n
    changes = [sum(a != b for a, b in zip(*pair)) for pair in itertools.pairwise(panels)]
    assert changes == [n] * (n - 1) + [0] + [n] * (n - 1)


@pytest.mark.parametrize(
    ("results", "way_out"),
    [
        ([(None, None)], "Name each"),
        ({"a": [torch.ones(2)]}, "before, after"),
        ({"a": [(None, [torch.ones(1)])]}, "torch.cat"),
        ({"a": [(None, torch.ones(9))]}, "8 or fewer"),
        ({"a": [(None, None)] * 9}, "1 to 8"),
    ],
)
def test_bad_results_are_told_the_way_out(results, way_out):
    with pytest.raises(mplearn.UsageError, match=way_out):
        draw_collectives(results)


def test_a_ring_needs_one_number_for_each_rank():
    with pytest.raises(mplearn.UsageError, match="3 × 3"):
        draw_ring_steps([torch.ones(3)] * 2)
