"""Programs that are wrong on every backend, and what their authors are told."""

import pytest
import torch
import torch.distributed as dist

import mplearn
from tests.support import line_of, one_line

pytestmark = pytest.mark.usefixtures("shared_modules")


def failure_of(program, ranks, kind, cause=None):
    with pytest.raises(kind) as failure:
        mplearn.run(program, ranks)
    assert cause is None or failure.value.cause == cause
    return failure.value


def send_then_receive():
    rank, n = dist.get_rank(), dist.get_world_size()
    dist.send(torch.ones(1), (rank + 1) % n)
    dist.recv(torch.ones(1), (rank - 1) % n)


def test_everyone_sends_first():
    error = failure_of(send_then_receive, 3, mplearn.DeadlockError, "p2p_cycle")
    assert error.cycle == (0, 1, 2)
    for phrase in (
        "rank 2 in send to rank 0",
        line_of(send_then_receive, "dist.send"),
    ):
        assert phrase in one_line(error)


def test_64_ranks_fit_a_screen():
    error = failure_of(send_then_receive, 64, mplearn.DeadlockError)
    assert len(error.cycle) == 64
    assert len(str(error).splitlines()) < 15 and "ranks 2-63" in str(error)


def test_groups_in_opposite_orders():
    def program():
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
        for group in groups[:: 1 - 2 * dist.get_rank()]:
            dist.all_reduce(torch.ones(1), group=group)

    text = one_line(failure_of(program, 2, mplearn.DeadlockError, "group_order"))
    for phrase in ("rank 0 in all_reduce on group 1", "rank 1 in all_reduce on group 2"):
        assert phrase in text


def test_each_rank_creates_only_its_own_group():
    def program():
        dist.new_group([0, 1] if dist.get_rank() < 2 else [2, 3])

    text = one_line(failure_of(program, 4, mplearn.MismatchError, "group_members_mismatch"))
    for phrase in (
        "new_group number 1",
        "rank 2 new_group of ranks 2, 3",
        line_of(program, "new_g"),
    ):
        assert phrase in text


def test_a_member_never_creates_the_group():
    def program():
        if dist.get_rank() == 0:
            dist.new_group([0, 1])

    assert "in new_group" in str(failure_of(program, 2, mplearn.DeadlockError))


def test_one_rank_has_fewer_batches():
    def program():
        for _ in range(3 if dist.get_rank() == 2 else 4):
            dist.all_reduce(torch.ones(1))

    text = one_line(failure_of(program, 3, mplearn.DeadlockError, "missing_collective"))
    for phrase in ("ranks 0, 1 in all_reduce", "rank 2 returned", "4 collectives", "has started 3"):
        assert phrase in text


def test_a_skipped_call_is_found_where_it_was_skipped():
    def add_up():
        dist.all_reduce(torch.ones(1))

    def program():
        dist.broadcast(torch.ones(1), 0) if dist.get_rank() else dist.broadcast(torch.zeros(1), 0)
        if dist.get_rank() != 1:
            add_up()  # skipped
        for _ in range(5):
            add_up()

    text = one_line(failure_of(program, 3, mplearn.DeadlockError, "skipped_collective"))
    assert "collective number 2" in text
    assert (
        text.partition("rank 1 skipped ")[2]
        .split()[0]
        .endswith(line_of(program, "# skipped") + ".")
    )


def test_in_a_loop_the_rank_with_fewer_calls_is_the_one_that_skipped():
    def program():
        for step in range(3):
            if (dist.get_rank(), step) != (2, 1):
                dist.all_reduce(torch.ones(1))
            dist.all_reduce(torch.zeros(1))

    assert "that rank 2 skipped" in one_line(failure_of(program, 4, mplearn.DeadlockError))


def test_a_warm_up_longer_than_the_microbatches():
    def program():
        if dist.get_rank() == 0:
            for _ in range(3):
                dist.send(torch.ones(1), 1)
        else:
            for _ in range(2):
                dist.recv(torch.ones(1), 0)

    text = one_line(failure_of(program, 2, mplearn.DeadlockError, "unmatched_p2p"))
    assert "3 sends to rank 1" in text


def test_a_deadlock_inside_backward():
    def program():
        x = torch.ones(1, requires_grad=True)
        if dist.get_rank() == 0:
            x.register_hook(lambda grad: dist.all_reduce(grad))
        x.sum().backward()

    assert line_of(program, "register_hook") in str(failure_of(program, 2, mplearn.DeadlockError))


def by_rank(*values):
    return values[dist.get_rank()]


def transfer(tensor):
    dist.recv(tensor, 0) if dist.get_rank() else dist.send(tensor, 1)


def ones(count):
    return [torch.ones(2) for _ in range(count)]


BAD_CALLS = {
    "shape": (lambda: dist.all_reduce(torch.ones(by_rank(2, 3))), "[2] float32", "[3] float32"),
    "equal counts": (
        lambda: dist.all_reduce(torch.ones(by_rank((2, 3), (3, 2)))),
        "[2, 3]",
        "[3, 2]",
    ),
    "transfer shape": (
        lambda: transfer(torch.ones(by_rank(2, 3))),
        "sends [2], but rank 1 expects [3]",
    ),
    "dtype": (lambda: transfer(torch.ones(2, dtype=by_rank(torch.int32, torch.float32))), "int32"),
    "kind": (lambda: by_rank(dist.barrier, lambda: dist.all_reduce(torch.ones(1)))(),),
    "root": (lambda: dist.broadcast(torch.ones(1), dist.get_rank()), "(root 0)", "(root 1)"),
    "op": (
        lambda: dist.all_reduce(torch.ones(1), by_rank(dist.ReduceOp.MAX, dist.ReduceOp.SUM)),
        "max",
    ),
    "list length": (lambda: dist.all_gather(ones(3), torch.ones(2)), "list of 3 for 2 ranks"),
    "piece size": (lambda: dist.all_gather(ones(2), torch.ones(by_rank(2, 1))), "Rank 1 sends [1]"),
    "one buffer": (lambda: dist.all_gather(ones(1) * 2, torch.ones(2)), "one and the same"),
    "splits": (lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)), "cannot cut 3 rows"),
    "column": (lambda: dist.all_reduce(torch.ones(2, 3)[:, 0]), "strides [3]", "use that copy"),
    "transposed send": (lambda: transfer(by_rank(torch.ones(2, 3).T, torch.ones(3, 2))), "[1, 3]"),
    "int16": (lambda: dist.all_reduce(torch.ones(1, dtype=torch.int16)), "int32"),
}
CAUSES = {
    **dict.fromkeys(["shape", "equal counts", "transfer shape", "piece size"], "shape_mismatch"),
    "dtype": "dtype_mismatch",
    "kind": "collective_mismatch",
    "root": "root_mismatch",
    "op": "reduce_op_mismatch",
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_calls(name):
    program, *phrases = BAD_CALLS[name]
    cause = CAUSES.get(name, "invalid_buffer")
    text = one_line(failure_of(program, 2, mplearn.MismatchError, cause))
    for phrase in (*phrases, "test_errors.py:", "Fails on: gloo", "Fix:"):
        assert phrase in text


def test_dimensions_of_size_one_do_not_matter():
    assert mplearn.run(lambda: transfer(torch.ones(by_rank((1, 3), (3,)))), 2).hazards == []


def test_a_peer_outside_the_world():
    error = failure_of(lambda: dist.send(torch.ones(1), 5), 2, mplearn.RankError)
    assert "no rank 5" in str(error)


def test_a_rank_cannot_start_a_simulation():
    assert "of its own" in str(failure_of(lambda: mplearn.run(print, 1), 1, mplearn.RankError))
