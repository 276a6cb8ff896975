import pytest
import torch
import torch.distributed as dist

import mplearn
from mplearn.viz.hangs import draw_hang
from mplearn.viz.html import run_html


def texts(hang):
    return [text.get_text() for text in draw_hang(hang).axes[0].texts]


def test_the_odd_rank_out_is_always_drawn():
    with pytest.raises(mplearn.DeadlockError) as failure:
        mplearn.run(lambda: dist.get_rank() == 21 or dist.barrier(), 64)
    shown = texts(failure.value._hang)
    assert {"rank 21", "returned"} <= set(shown) and "58 more ranks" in shown[-1]


def test_a_mismatch_shows_each_tensor():
    with pytest.raises(mplearn.MismatchError) as failure:
        mplearn.run(lambda: dist.all_reduce(torch.ones(2 + dist.get_rank())), 2)
    shown = " ".join(texts(failure.value._hang))
    assert "[2] float32" in shown and "[3] float32" in shown


def test_a_run_draws_its_wait_cycle():
    def exchange():
        other = 1 - dist.get_rank()
        for handle in (dist.isend(torch.ones(1), other), dist.irecv(torch.ones(1), other)):
            handle.wait()

    assert "<img" in run_html(mplearn.run(exchange, 2))
