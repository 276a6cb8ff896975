"""Whether the simulator's time grows linearly in ranks and in calls.

python benchmarks/scaling.py

Each figure is the time for one rank's call in a large run over that in a small one, so 1 is linear.
A whole run is timed: starting the ranks, the calls, the search for hazards and the report.

Some work is quadratic whatever the simulator does. An all-gather among n ranks writes n pieces on
each of them; the pieces here are one number, which keeps that small. Every rank must call
`new_group` for every group, so the number of groups is fixed here, and they grow with the world.
And torch itself lists a group's n members on each of them when it creates one. Also, 512 threads and
their state no longer fit the processor's caches.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from timing import describe_machine, interleaved_medians

import mplearn

RANKS, CALLS_AT_ANY_RANKS = (8, 64, 512), 10
CALLS, RANKS_AT_ANY_CALLS = (50, 1000), 8
GROUPS = 4
ROUNDS = 3


def all_reduce(calls: int) -> None:
    x = torch.zeros(16)
    for _ in range(calls):
        dist.all_reduce(x)


def packed_all_gather(calls: int) -> None:
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    piece, whole = torch.ones(1), torch.empty(dist.get_world_size())
    for _ in range(calls):
        all_gather(whole, piece)


def ring_transfers(calls: int) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    sent, received = torch.ones(16), torch.empty(16)
    for _ in range(calls // 2):
        send = dist.P2POp(dist.isend, sent, (rank + 1) % size)
        receive = dist.P2POp(dist.irecv, received, (rank - 1) % size)
        for handle in dist.batch_isend_irecv([send, receive]):
            handle.wait()


def subgroups(calls: int) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    groups = [dist.new_group(list(range(first, size, GROUPS))) for first in range(GROUPS)]
    x = torch.zeros(16)
    for _ in range(calls):
        dist.all_reduce(x, group=groups[rank % GROUPS], async_op=True).wait()


def deadlock_report(calls: int) -> None:
    """The last rank leaves one call early, so the report compares every rank's history."""
    all_reduce(calls - (dist.get_rank() == dist.get_world_size() - 1))


def simulate(program: Callable[[int], None], ranks: int, calls: int) -> None:
    try:
        hazards = mplearn.run(program, ranks, args=(calls,), timeout=None).hazards
    except mplearn.DeadlockError:
        assert program is deadlock_report
    else:
        assert program is not deadlock_report and not hazards


def measure(program: Callable[[int], None], axis: str, sizes: list[tuple[int, int]]) -> None:
    contenders = {
        f"{program.__name__}, {ranks} ranks, {calls} calls": functools.partial(
            simulate, program, ranks, calls
        )
        for ranks, calls in sizes
    }
    medians = interleaved_medians(contenders, ROUNDS).values()
    costs = [seconds / (ranks * calls) for seconds, (ranks, calls) in zip(medians, sizes)]
    print(f"  a rank's call: {', '.join(f'{1e6 * cost:.0f}' for cost in costs)} µs")
    print(f"{program.__name__}, most over fewest {axis}: {costs[-1] / costs[0]:.3g}\n")


def main() -> None:
    describe_machine()
    for program in (all_reduce, packed_all_gather, ring_transfers, subgroups, deadlock_report):
        measure(program, "ranks", [(ranks, CALLS_AT_ANY_RANKS) for ranks in RANKS])
        measure(program, "calls", [(RANKS_AT_ANY_CALLS, calls) for calls in CALLS])


if __name__ == "__main__":
    main()
