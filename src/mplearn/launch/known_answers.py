"""Each kind of call that the course makes, on numbers whose result is known."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from mplearn.launch.scripts import device
from mplearn.wording import format_ranks

Outcome = tuple[str, Tensor, Tensor]  # the call, what this rank got, and what it should have got


def try_calls() -> dict[str, bool]:
    """Whether each call gave this rank the right values. Every rank must call this."""
    rank, n = dist.get_rank(), dist.get_world_size()
    # Row r is rank r's buffer. No two numbers are alike, and float32 sums them exactly.
    table = torch.arange(1.0, 2 * n * n + 1, device=device()).view(n, 2 * n)
    outcomes = [*_reductions(table, rank), *_movements(table, rank)]
    if n > 1:
        outcomes += [*_transfers(table, rank), *_in_a_subgroup(table, rank)]
    dist.barrier()
    return {call: torch.equal(got, expected) for call, got, expected in outcomes}


def wrong_values(results: list[dict[str, bool]]) -> list[str]:
    return [
        f"{call} gave wrong values on {format_ranks(wrong)}."
        for call in results[0]
        if (wrong := [rank for rank, right in enumerate(results) if not right[call]])
    ]


def _reductions(table: Tensor, rank: int) -> Iterator[Outcome]:
    n, total = len(table), table.sum(0)
    x = table[rank].clone()
    dist.all_reduce(x)
    yield "all_reduce", x, total

    x = table[rank].double()
    dist.all_reduce(x, dist.ReduceOp.MAX, async_op=True).wait()
    yield "asynchronous all_reduce", x, table[-1].double()

    ones = table.new_ones(2, dtype=torch.bfloat16)
    dist.all_reduce(ones)
    yield "all_reduce in bfloat16", ones, torch.full_like(ones, n)

    x = torch.zeros_like(total, requires_grad=True)
    x.register_post_accumulate_grad_hook(lambda x: dist.all_reduce(x.grad))
    x.backward(table[rank].clone())
    yield "all_reduce in backward", torch.as_tensor(x.grad), total

    piece = table.new_zeros(2)
    dist.reduce_scatter(piece, list(table[rank].clone().chunk(n)))
    yield "reduce_scatter", piece, total.chunk(n)[rank]


def _movements(table: Tensor, rank: int) -> Iterator[Outcome]:
    n = len(table)
    x = table[rank].long()
    dist.broadcast(x, src=n - 1)
    yield "broadcast", x, table[-1].long()

    rows = [torch.zeros_like(row) for row in table]
    dist.all_gather(rows, table[rank].clone())
    yield "all_gather", torch.stack(rows), table

    x = torch.zeros_like(table[rank])
    dist.all_to_all_single(x, table[rank].clone())
    yield "all_to_all", x, table.chunk(n, 1)[rank].flatten()


def _transfers(table: Tensor, rank: int) -> Iterator[Outcome]:
    mine, before, after = table[rank].clone(), (rank - 1) % len(table), (rank + 1) % len(table)
    x = torch.zeros_like(mine)
    if rank == 0:  # somebody must send first, and not everybody may
        dist.send(mine, after)
    dist.recv(x, before)
    if rank != 0:
        dist.send(mine, after)
    yield "send and recv", x, table[before]

    x = torch.zeros_like(mine)
    batch = [dist.P2POp(dist.isend, mine, before), dist.P2POp(dist.irecv, x, after)]
    for handle in dist.batch_isend_irecv(batch):
        handle.wait()
    yield "batch_isend_irecv", x, table[after]


def _in_a_subgroup(table: Tensor, rank: int) -> Iterator[Outcome]:
    others = dist.new_group(list(range(1, len(table))))
    x = table[rank].clone()
    if rank != 0:
        dist.all_reduce(x, group=others)
    yield "all_reduce in a subgroup", x, table[1:].sum(0) if rank else table[0]
