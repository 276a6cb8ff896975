"""Small helpers for code that runs on a rank."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import TextIO

import torch
import torch.distributed as dist

from mplearn.errors import UsageError
from mplearn.launch.backends import (
    BACKEND_VARIABLE,
    SHARE_GPU_VARIABLE,
    choose_backend,
    loopback_environment,
    start_group,
)
from mplearn.launch.restarts import fresh_store, store_outlives_ranks
from mplearn.layout import Cluster
from mplearn.simulator.rank import is_simulated
from mplearn.torch_internals.timeouts import default_timeout
from mplearn.wording import count


def device() -> torch.device:
    """This rank's device: its GPU under NCCL, and otherwise the CPU."""
    if dist.is_initialized() and "nccl" in dist.get_backend() and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def print0(
    *values: object, sep: str = " ", end: str = "\n", file: TextIO | None = None, flush: bool = True
) -> None:
    """`print`, on rank 0 only."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        # As one write, so that another rank's output cannot land in the middle of the line.
        print(sep.join(map(str, values)) + end, end="", file=file, flush=flush)


@contextlib.contextmanager
def process_group(backend: str | None = None, timeout: float = 300) -> Iterator[torch.device]:
    """Start a torchrun script's default group, give the rank's device, and clean up at the end.

    `backend` is "nccl", "gloo" or "auto", which is NCCL if every rank on this machine can have a
    GPU. The default is the variable MPLEARN_BACKEND, or else "auto". Run without torchrun, the
    script is a world of one rank. `timeout` is how long a call may wait for the other ranks,
    also in the groups and meshes that the block makes.
    """
    backend = backend or os.environ.get(BACKEND_VARIABLE, "auto")
    if backend == "sim":
        raise UsageError("A script's backend is auto, gloo or nccl. `mplearn run` simulates any.")
    limit = timedelta(seconds=timeout)
    options: dict[str, object] = {"timeout": limit}
    alone = Cluster(1).environment(0) if "RANK" not in os.environ else {}
    if alone:
        options.update(store=dist.HashStore(), rank=0, world_size=1)
    variables = {**os.environ, **alone}
    local_ranks = int(variables.get("LOCAL_WORLD_SIZE", 1))
    if local_ranks == int(variables["WORLD_SIZE"]):
        for name, value in loopback_environment().items():
            os.environ.setdefault(name, value)
    backend, remark = choose_backend(backend, local_ranks, variables.get(SHARE_GPU_VARIABLE) == "1")
    if not alone and store_outlives_ranks() and not is_simulated():
        store, rank, size = next(dist.rendezvous("env://", timeout=limit))
        options.update(store=fresh_store(store, rank, size, limit), rank=rank, world_size=size)
    start_group(backend, int(variables.get("LOCAL_RANK", 0)), local_ranks, **options)
    remark = "simulated" if is_simulated() else remark
    print0(f"{count(dist.get_world_size(), 'rank')}, {remark or f'using {backend}'}")
    try:
        with contextlib.nullcontext() if is_simulated() else default_timeout(limit):
            yield device()
        dist.barrier()  # a rank that leaves early would cut off one that is still receiving
    except BaseException:
        if backend == "gloo":  # NCCL would wait here for calls that can no longer finish
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
