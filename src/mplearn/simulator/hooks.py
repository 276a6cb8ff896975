"""Connect torch to the simulated ranks in this process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from mplearn.simulator.batches import watched_batches
from mplearn.simulator.cuda import simulated_cuda
from mplearn.simulator.devices import Devices
from mplearn.simulator.measuring import measuring_hooks
from mplearn.simulator.options import RunOptions
from mplearn.simulator.rank import SimulatedRank
from mplearn.torch_internals import function_modes, groups, meshes
from mplearn.tracing.locations import owner_of

CurrentRank = Callable[[], SimulatedRank | None]  # None on a thread that is no rank's


def communicating(current: CurrentRank) -> SimulatedRank:
    if rank := current():
        return rank
    raise NotImplementedError(
        "This thread or process was started by a rank, and cannot communicate for it. For a thread, "
        "give each rank a process, with processes=True (--processes). To start ranks from a script, "
        "use torch.multiprocessing.spawn."
    )


def rank_hooks(
    current: CurrentRank, options: RunOptions, store: Callable[[], dist.Store]
) -> Iterator[contextlib.AbstractContextManager[Any]]:
    """All but the one that catches the calls. `store()` is where the ranks of a world meet."""

    def meet_at(address: str) -> dist.Store:
        communicating(current).address = address
        return store()

    def settle(future: Any) -> None:
        if rank := current():
            rank.handles.settle(future)

    def during_backward() -> contextlib.AbstractContextManager[None]:
        rank = current()
        return rank.observer.during_backward() if rank else contextlib.nullcontext()

    def devices() -> Devices | None:
        rank = current()
        return rank.devices if rank else None

    def with_values() -> SimulatedRank | None:
        return rank if (rank := current()) and rank.has_values else None

    def on_cuda_mesh() -> None:
        if gpus := devices():
            gpus.start_on_local_rank()

    yield groups.simulated_groups(
        lambda *group: communicating(current).create_group(*group), options.backend == "gloo"
    )
    yield groups.meeting_in(meet_at)
    yield groups.before_future_waits(settle)
    yield meshes.meshes_by_rank(lambda: rank.number if (rank := current()) else None, on_cuda_mesh)
    yield function_modes.in_every_backward(during_backward)
    yield watched_batches(lambda hazard: communicating(current).report(hazard))
    if options.cluster.gpus:
        yield function_modes.in_pack_hooks(during_backward, lambda file: owner_of(file) == "user")
        yield simulated_cuda(devices)
    if options.cluster.gpus and options.measure:
        yield from measuring_hooks(lambda: rank.measuring if (rank := current()) else None, options)
    for watch in options.watches:
        yield from watch.hooks(with_values if options.measure else current)
