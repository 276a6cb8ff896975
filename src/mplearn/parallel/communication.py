"""torch's collectives as plain functions of a tensor: any dimension, uneven shards, no gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .shards import Group, rank_and_size, shard_sizes


def all_gather_dim(shard: Tensor, dim: int, sizes: list[int], group: Group) -> Tensor:
    """All-gather along `dim`, where rank r's shard has `sizes[r]` entries."""
    return start_all_gather_dim(shard, dim, sizes, group, async_op=False)()


def reduce_scatter_dim(partial_sum: Tensor, dim: int, sizes: list[int], group: Group) -> Tensor:
    """Reduce-scatter along `dim`: rank r gets `sizes[r]` entries of the sum."""
    return start_reduce_scatter_dim(partial_sum, dim, sizes, group, async_op=False)()


def start_all_gather_dim(
    shard: Tensor, dim: int, sizes: list[int], group: Group, async_op: bool = True
) -> Callable[[], Tensor]:
    """Start `all_gather_dim`. Call the result, once, to wait for the whole tensor."""
    if len(sizes) == 1:
        return shard.clone
    padded = _pad(shard, dim, max(sizes))  # gloo only gathers shards of one size
    shards = [torch.empty_like(padded) for _ in sizes]
    work = dist.all_gather(shards, padded, group=group, async_op=async_op)

    def finish() -> Tensor:
        if async_op:
            work.wait()
        return torch.cat([shard.narrow(dim, 0, size) for shard, size in zip(shards, sizes)], dim)

    return finish


def start_reduce_scatter_dim(
    partial_sum: Tensor, dim: int, sizes: list[int], group: Group, async_op: bool = True
) -> Callable[[], Tensor]:
    """Start `reduce_scatter_dim`. Call the result, once, to wait for this rank's shard."""
    if len(sizes) == 1:
        return partial_sum.clone
    shards = [_pad(shard, dim, max(sizes)) for shard in partial_sum.split(sizes, dim)]
    total = torch.empty_like(shards[0])
    work = dist.reduce_scatter(total, shards, group=group, async_op=async_op)

    def finish() -> Tensor:
        if async_op:
            work.wait()
        return total.narrow(dim, 0, sizes[dist.get_rank(group)]).contiguous()

    return finish


def all_to_all_dims(
    x: Tensor, split_dim: int, concat_dim: int, send: list[int], receive: list[int], group: Group
) -> Tensor:
    """Send `send[r]` entries of `split_dim` to rank r, and get `receive[r]` of `concat_dim` from it."""
    if len(send) == 1:
        return x.clone()
    # `all_to_all_single` moves runs of flat memory. If each slice travels with `concat_dim`
    # outermost, then the slices arrive already concatenated.
    slices = [part.movedim(concat_dim, 0) for part in x.split(send, split_dim)]
    counts, row = [part.numel() for part in slices], slices[dist.get_rank(group)].shape[1:]
    if split_dim % x.dim() == concat_dim % x.dim():  # rows that are in order need no copy
        sent = x.movedim(concat_dim, 0).contiguous().view(-1)
    else:
        sent = x.new_empty(x.numel())
        for place, part in zip(sent.split(counts), slices):
            place.view_as(part).copy_(part)
    received = x.new_empty(sum(receive), *row)
    dist.all_to_all_single(
        received.view(-1), sent, [n * row.numel() for n in receive], counts, group
    )
    # Detached, as a view that an autograd function returns cannot be changed in place.
    return received.movedim(0, concat_dim).detach()


def sizes_by_rank(
    shard: Tensor, dim: int, size: int | None, group: Group, name: str = "size"
) -> list[int]:
    """Every rank's size along `dim`: from the whole `size`, which users call `name`, or exchanged."""
    rank, ranks = rank_and_size(group)
    if size is None and ranks == 1:
        return [shard.size(dim)]
    if size is None:
        mine = torch.tensor([shard.size(dim)], device=shard.device)
        return all_gather_dim(mine, 0, [1] * ranks, group).tolist()
    sizes = shard_sizes(size, ranks)
    if shard.size(dim) != sizes[rank]:
        whole = "sequence" if name == "length" else "tensor"
        raise ValueError(
            f"{name}={size} over {ranks} ranks gives rank {rank} a shard of {sizes[rank]} along "
            f"dimension {dim}, but its shard has {shard.size(dim)}. Pass the whole {whole}'s {name}."
        )
    return sizes


def all_to_all_sizes(
    x: Tensor,
    split_dim: int,
    concat_dim: int,
    send_sizes: Sequence[int] | Tensor | None,
    receive_sizes: Sequence[int] | Tensor | None,
    group: Group,
) -> tuple[list[int], list[int]]:
    """The sizes that `all_to_all` sends and receives: checked if given, or else found."""
    rank, ranks = rank_and_size(group)
    size = x.size(split_dim)
    send = shard_sizes(size, ranks) if send_sizes is None else _listed("send", send_sizes, ranks)
    if sum(send) != size:
        raise ValueError(
            f"send_sizes={send} must add up to {size}, the size of x along dimension {split_dim}."
        )
    outgoing = [part.size(concat_dim) for part in x.split(send, split_dim)]
    if receive_sizes is None and ranks == 1:
        return send, outgoing
    if receive_sizes is None:
        mine = torch.tensor(outgoing, device=x.device)
        return send, all_to_all_dims(mine, 0, 0, [1] * ranks, [1] * ranks, group).tolist()
    receive = _listed("receive", receive_sizes, ranks)
    if receive[rank] != outgoing[rank]:
        raise ValueError(
            f"receive_sizes[{rank}] is {receive[rank]}, but rank {rank} sends itself {outgoing[rank]} "
            f"along dimension {concat_dim}. Leave receive_sizes out, and the ranks exchange them."
        )
    return send, receive


def _listed(direction: str, sizes: Sequence[int] | Tensor, ranks: int) -> list[int]:
    numbers = sizes.tolist() if isinstance(sizes, Tensor) else sizes
    fits = isinstance(numbers, Sequence) and len(numbers) == ranks
    if not fits or not all(isinstance(n, int) and n >= 0 for n in numbers):
        raise ValueError(
            f"{direction}_sizes must be a list or tensor of {ranks} whole numbers, 0 or more: one "
            f"for each rank of the group. It is {numbers!r:.60}."
        )
    return list(numbers)


def _pad(shard: Tensor, dim: int, size: int) -> Tensor:
    if shard.size(dim) == size:
        return shard.contiguous()
    shape = list(shard.shape)
    shape[dim] = size
    padded = shard.new_zeros(shape)
    padded.narrow(dim, 0, shard.size(dim)).copy_(shard)
    return padded
