"""On a torch that the simulator was not tested with, try it before trusting it."""

from __future__ import annotations

import functools

import torch
import torch.distributed as dist

from mplearn.errors import Error
from mplearn.layout import Cluster
from mplearn.simulator import RunSetup, is_simulated, simulate
from mplearn.torch_internals import versions
from mplearn.tracing.watchdog import Limits

_EXPECTED = [[3.0, 1.0, 2.0, 2.0], [3.0, 1.0, 2.0, 1.0]]


def check_simulator() -> None:
    if not versions.is_tested() and not is_simulated() and (problem := _problem()):
        raise Error(
            f"The simulator fails its self-check on torch {torch.__version__} ({problem}). It is "
            f'tested on {", ".join(versions.TESTED)}. Install one of those, or use backend="gloo".'
        )


@functools.cache
def _problem() -> str:
    try:
        results, _, hazards = simulate(_program, RunSetup(Cluster(2), Limits(timeout=60)))
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().splitlines()[-1:]}"
    return "" if (results, hazards) == (_EXPECTED, []) else f"wrong results: {results}"


def _program() -> list[float]:
    """A collective in backward, one on a subgroup, and a batch of transfers."""
    rank = dist.get_rank()
    mine = torch.tensor([rank + 1.0])
    x = torch.ones(1, requires_grad=True)
    x.register_post_accumulate_grad_hook(lambda x: dist.all_reduce(x.grad))
    x.backward(mine.clone())
    pieces, theirs = [torch.zeros(1), torch.zeros(1)], torch.zeros(1)
    dist.all_gather(pieces, mine, dist.new_group([0, 1]))
    swap = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
    for handle in dist.batch_isend_irecv(swap):
        handle.wait()
    assert x.grad is not None
    return torch.cat([x.grad, *pieces, theirs]).tolist()
