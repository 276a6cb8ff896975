"""A few things that the simulator's hazards say about NCCL. A rehearsal tries those about gloo."""

from collections.abc import Iterator
from unittest import SkipTest

import torch
import torch.distributed as dist
from torch import Tensor

from mplearn.launch.scripts import device
from mplearn.selftest.ranks import Expectation
from mplearn.simulator.rank import is_simulated


def tags() -> Iterator[Expectation]:
    on_nccl = _is_nccl()
    if dist.get_rank() == 0:
        messages = [torch.tensor([tag], device=device()) for tag in (1, 2)]
        handles = [dist.isend(x, 1, tag=tag) for x, tag in zip(messages, (1, 2))]
    else:
        messages = [torch.tensor([0], device=device()) for _ in range(2)]
        handles = [dist.irecv(x, 0, tag=tag) for x, tag in zip(messages, (2, 1))]
    for handle in filter(None, handles):
        handle.wait()
    if dist.get_rank() == 1:
        yield Expectation("the receive with tag 2", int(messages[0]), 1 if on_nccl else 2)


def batch_handles() -> Iterator[Expectation]:
    on_nccl, peer = _is_nccl(), 1 - dist.get_rank()
    sent, received = (torch.ones(4, device=device()) for _ in range(2))
    batch = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)]
    for handle in (handles := dist.batch_isend_irecv(batch)):
        handle.wait()
    yield Expectation("the number of handles", len(handles), 1 if on_nccl else 2)


def refusals() -> Iterator[Expectation]:
    on_nccl, numbers = _is_nccl(), torch.ones(4, 4, dtype=torch.int32, device=device())
    yield Expectation("a tensor on the CPU raises", _raises(torch.ones(4)), on_nccl)
    yield Expectation("a column slice raises", _raises(numbers[:, 0]), on_nccl)
    yield Expectation("int16 raises", _raises(numbers.short()), True)
    yield Expectation("a bitwise AND raises", _raises(numbers, dist.ReduceOp.BAND), on_nccl)


def _raises(x: Tensor, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> bool:
    try:
        dist.all_reduce(x, op)
    except (RuntimeError, TypeError, ValueError):
        return True
    return False


def _is_nccl() -> bool:
    if is_simulated():
        raise SkipTest("The simulator cannot test its own claims.")
    return dist.get_backend() == "nccl"
