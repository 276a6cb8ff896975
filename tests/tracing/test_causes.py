"""Each diagnosis of a hang or a mismatch has a stable name."""

import pickle

import pytest
import torch
import torch.distributed as dist

import mplearn


def send_first(rank, x):
    dist.send(x, 1 - rank)


def other_tags(rank, x):
    dist.send(x, 1, tag=1) if rank == 0 else dist.recv(x, 0, tag=2)


def other_groups(rank, x):
    groups = dist.new_group(), dist.new_group()
    dist.all_reduce(x, group=groups[rank])


def send_against_barrier(rank, x):
    dist.send(x, 1) if rank == 0 else dist.barrier()


def skip_the_first(size):
    def program(rank, x):
        if rank == 0:
            dist.all_reduce(torch.ones(size))
        dist.all_reduce(x)

    return program


def uncapped_warm_up(rank, x):
    if rank == 0:
        dist.send(x, 1)
        dist.send(x, 1)
        dist.send(x, 1)
    elif rank == 1:
        dist.recv(x, 0)
        dist.send(x, 2)
        dist.recv(x, 0)
        dist.send(x, 0)
    else:
        dist.recv(x, 1)


DEADLOCKS = [
    ("p2p_cycle", 2, send_first),
    ("tag_mismatch", 2, other_tags),
    ("group_order", 2, other_groups),
    ("p2p_against_collective", 2, send_against_barrier),
    ("surplus_send", 3, uncapped_warm_up),
    ("unmatched_p2p", 2, lambda rank, x: rank or dist.send(x, 1)),
    ("missing_collective", 2, lambda rank, x: rank or dist.barrier()),
    ("skipped_collective", 2, skip_the_first(size=1)),
]
OPS = dist.ReduceOp.SUM, dist.ReduceOp.MAX
MISMATCHES = [
    ("collective_mismatch", 2, lambda rank, x: dist.barrier() if rank else dist.all_reduce(x)),
    ("dtype_mismatch", 2, lambda rank, x: dist.all_reduce(x.double() if rank else x)),
    ("reduce_op_mismatch", 2, lambda rank, x: dist.all_reduce(x, OPS[rank])),
    ("root_mismatch", 2, lambda rank, x: dist.broadcast(x, rank)),
    ("shape_mismatch", 2, lambda rank, x: dist.all_reduce(torch.ones(2 + rank))),
]


@pytest.mark.parametrize(
    ("kind", "cause", "ranks", "program"),
    [(mplearn.DeadlockError, *case) for case in DEADLOCKS]
    + [(mplearn.MismatchError, *case) for case in MISMATCHES],
)
def test_the_cause_is_named_and_survives_pickling(kind, cause, ranks, program):
    with pytest.raises(kind) as failure:
        mplearn.run(lambda: program(dist.get_rank(), torch.ones(1)), ranks)
    assert pickle.loads(pickle.dumps(failure.value)).cause == cause


def test_no_cause_is_named_without_a_diagnosis():
    assert mplearn.DeadlockError("stuck").cause == mplearn.MismatchError("odd").cause == "unknown"
