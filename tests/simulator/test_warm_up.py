"""A 1F1B warm-up that is too long, and a wrong order that looks like it."""

import pytest
import torch
import torch.distributed as dist

import mplearn
from tests.support import one_line

pytestmark = pytest.mark.usefixtures("shared_modules")


def one_f_one_b(m, capped, batched):
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    warm_up = min(last - rank, m) if capped else last - rank

    def transfer(*ops):
        ops = [dist.P2POp(op, torch.ones(2), rank + to) for op, to in ops if 0 <= rank + to <= last]
        for together in [ops] if batched and ops else [[op] for op in ops]:
            for work in dist.batch_isend_irecv(together):
                work.wait()

    dist.barrier()
    for _ in range(warm_up):
        transfer((dist.irecv, -1))
        transfer((dist.isend, 1))
    if m > warm_up:
        transfer((dist.irecv, -1))
    for left in reversed(range(m - warm_up)):
        transfer((dist.isend, 1), (dist.irecv, 1))
        transfer((dist.isend, -1), *[(dist.irecv, -1)] * bool(left))
    for _ in range(warm_up):
        transfer((dist.irecv, 1))
        transfer((dist.isend, -1))


def hang(ranks, *args):
    with pytest.raises(mplearn.DeadlockError) as failure:
        mplearn.run(one_f_one_b, ranks, args=args)
    return failure.value


@pytest.mark.parametrize(("ranks", "m"), [(3, 1), (4, 1), (4, 2), (6, 2), (6, 4)])
def test_a_warm_up_that_exceeds_the_microbatch_count(ranks, m):
    assert mplearn.run(one_f_one_b, ranks, args=(m, True, True)).hazards == []
    error = hang(ranks, m, False, True)
    assert error.cause == "surplus_send" and f"send number {m + 1} " in one_line(error)


@pytest.mark.parametrize("ranks", [2, 4])
def test_sends_that_only_face_each_other_are_told_to_batch(ranks):
    assert hang(ranks, 4, True, False).cause == "p2p_cycle"
