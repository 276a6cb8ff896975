"""Start the ranks, and arrange them in a mesh with one axis for each method."""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.nn  # if an optimizer imported it later, gloo could abort at the exit
from torch.distributed import ProcessGroup

TIMEOUT = timedelta(minutes=5)


def initialize_distributed() -> torch.device:
    """Join the other ranks, with the variables that torchrun sets. Returns this rank's device."""
    if not torch.cuda.is_available():
        dist.init_process_group("gloo", timeout=TIMEOUT)
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))  # each node numbers its own GPUs
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", timeout=TIMEOUT, device_id=device)
    return device


@dataclass(frozen=True)
class Mesh:
    """This rank's groups. Its place on an axis is `mesh.tp.rank()`, of `mesh.tp.size()`."""

    dp: ProcessGroup
    tp: ProcessGroup  # milestone 2
    pp: ProcessGroup  # milestone 3
    embedding: ProcessGroup | None  # milestone 3
    cp: ProcessGroup  # milestone 4
    replicas: ProcessGroup  # DP × CP: the ranks that have the same weights, and other tokens


def build_mesh(tp: int = 1, cp: int = 1, pp: int = 1) -> Mesh:
    """The DP degree is what is left. TP is innermost, so that its ranks share a node and NVLink."""
    dp = divide(dist.get_world_size(), tp * cp * pp, "ranks")
    ranks = torch.arange(dist.get_world_size()).view(pp, dp, cp, tp)
    ends = ranks[sorted({0, pp - 1})]  # milestone 3
    return Mesh(
        dp=group_along(ranks, 1),
        tp=group_along(ranks, 3),  # milestone 2
        pp=group_along(ranks, 0),  # milestone 3
        embedding=group_along(ends, 0),  # milestone 3
        cp=group_along(ranks, 2),  # milestone 4
        replicas=group_along(ranks.flatten(1, 2), 1),
    )


def group_along(ranks: torch.Tensor, axis: int) -> ProcessGroup:
    """Every rank must create every group, in one order. It keeps the one that it is in, or None."""
    groups = ranks.movedim(axis, -1).flatten(0, -2).tolist()
    return dist.new_subgroups_by_enumeration(groups, timeout=TIMEOUT)[0]


def divide(total: int, parts: int, what: str) -> int:
    if total % parts:
        raise SystemExit(f"The number of {what} is {total}, but must be a multiple of {parts}.")
    return total // parts
