"""Make torch's process groups without a network, and keep each rank's set of them apart."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import urllib.parse
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from mplearn.torch_internals.patching import patched

c10d_bindings: Any = torch._C._distributed_c10d  # its type stubs are incomplete

_BACKEND = "mplearn"

_bound_to_simulated_gpu: weakref.WeakSet[Any] = weakref.WeakSet()


class SimulatedGroup(dist.ProcessGroup):
    """A group that only knows who is in it. Its calls are caught in `operators.intercept`."""

    carrier: Any = None  # a gloo backend with the same members, if gloo is to move the data

    def _get_backend(self, device: torch.device) -> Any:
        return super()._get_backend(torch.device("cpu"))

    def __repr__(self) -> str:
        return f"<process group {self.group_name} of {self.size()} ranks>"


def _make_group(options: Any, over_gloo: bool) -> SimulatedGroup:
    rank, size = options.group_rank, options.group_size
    group = SimulatedGroup(rank, size)  # type: ignore[call-arg]
    if over_gloo:
        group.carrier = dist.ProcessGroupGloo(options.store, rank, size, options.timeout)
    # torch keeps a group's name and devices on a backend, so it needs one. No call reaches it.
    placeholder = c10d_bindings.FakeProcessGroup._create_internal(rank, size)
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    for device in map(torch.device, ("cpu", "meta")):
        group._register_backend(device, dist.ProcessGroup.BackendType.CUSTOM, placeholder)
    return group


@functools.cache
def _register_backend() -> list[str]:
    """Also returns the names of the parameters of the function that makes groups."""
    dist.Backend.register_backend(_BACKEND, _make_group, extended_api=True, devices=["cpu"])
    return list(inspect.signature(c10d._new_process_group_helper).parameters)


@contextlib.contextmanager
def simulated_groups(
    on_new_group: Callable[[str, tuple[int, ...], int, int], None], over_gloo: bool
) -> Iterator[None]:
    """Make every new group a `SimulatedGroup`, whichever backend it asks for.

    `on_new_group(name, ranks, rank, size)` hears of each, on members and others alike. The default
    group's `ranks` are empty. With `over_gloo`, a group that asks for gloo is a real one.
    """
    parameters = _register_backend()
    real_helper = c10d._new_process_group_helper

    def helper(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(parameters, args), **kwargs)
        asked_for, device_id = arguments["backend"], arguments.get("device_id")
        on_new_group(
            arguments["group_name"],
            tuple(arguments["global_ranks_in_group"]),
            arguments["group_rank"],
            arguments["group_size"],
        )
        if over_gloo and asked_for == dist.Backend.GLOO:
            arguments.update(device_id=None)
            return real_helper(**arguments)
        arguments.update(backend=dist.Backend(_BACKEND), backend_options=over_gloo, device_id=None)
        group, store = real_helper(**arguments)
        if isinstance(group, SimulatedGroup):  # so that `get_backend` answers as it would for real
            c10d._world.pg_map[group] = (asked_for, store)
            c10d._world.pg_backend_config[group] = "cpu:gloo"
            if device_id is not None:
                note_bound(group)
        return group, store

    with patched(c10d, "_new_process_group_helper", helper):
        yield


@contextlib.contextmanager
def registered_by_thread() -> Iterator[None]:
    """C++ looks groups up by name, and ranks that are threads have groups of the same name."""
    c10d_bindings._set_thread_isolation_mode(True)
    try:
        yield
    finally:
        c10d_bindings._set_thread_isolation_mode(False)


def asked_backends(group: dist.ProcessGroup | None = None) -> tuple[str | None, str | None]:
    """The group's backend for CPU tensors and for GPU tensors. None if neither gloo nor NCCL."""
    asked = str(dist.get_backend(group)).lower()
    asked = "cpu:gloo,cuda:nccl" if asked == dist.Backend.UNDEFINED else asked
    pairs = [pair.strip().rpartition(":") for pair in asked.split(",")]
    known = {device: name if name in ("gloo", "nccl") else None for device, _, name in pairs}
    first = next(iter(known.values()))
    return known.get("cpu", first), known.get("cuda", first)


def note_bound(group: Any) -> None:
    """The program passed `device_id=` for this group. torch cannot be told of a simulated GPU."""
    _bound_to_simulated_gpu.add(group)


def is_bound(group: dist.ProcessGroup) -> bool:
    """Whether it got `device_id=`. Every group inherits that from the default group."""
    simulated = group in _bound_to_simulated_gpu or dist.group.WORLD in _bound_to_simulated_gpu
    return simulated or group.bound_device_id is not None


def meeting_in(store: Callable[[str], dist.Store]) -> contextlib.AbstractContextManager[None]:
    """Have `init_process_group` use `store(address)`, in place of the port or file that it names."""

    def rendezvous(
        url: str, rank: int, world_size: int, **_: Any
    ) -> Iterator[tuple[Any, int, int]]:
        parts = urllib.parse.urlparse(url)
        query = dict(urllib.parse.parse_qsl(parts.query))
        if rank < 0:
            rank = int(query.get("rank") or os.environ["RANK"])
        if world_size < 0:
            world_size = int(query.get("world_size") or os.environ["WORLD_SIZE"])
        port = os.environ.get("MASTER_PORT") if parts.scheme == "env" else parts.port
        yield (
            store(os.path.abspath(parts.path) if parts.scheme == "file" else f"port {port}"),
            rank,
            world_size,
        )

    return patched(c10d, "rendezvous", rendezvous)


def nccl_is_accepted() -> contextlib.AbstractContextManager[None]:
    """Keep a CPU build from warning that it has no default timeout for NCCL."""
    return patched(c10d, "default_pg_nccl_timeout", vars(c10d)["default_pg_timeout"])


def forget_groups() -> None:
    """Drop this thread's entries from the C++ registry of groups."""
    c10d_bindings._unregister_all_process_groups()


def world_state() -> list[tuple[dict[str, Any], str, Callable[[], Any]]]:
    """All that `torch.distributed` remembers: where, by what name, and how a new process has it."""
    tables = "_pg_map _pg_names _pg_group_ranks _pg_backend_config _tags_to_pg _pg_to_tag".split()  # noqa: SIM905
    makers: dict[str, Callable[[], Any]] = {
        **dict.fromkeys(tables, dict),
        "_world": c10d._World,
        "_group_count": int,
        "_backend": lambda: dist.Backend.UNDEFINED,
        "_default_pg_init_method": lambda: None,
    }
    return [(vars(c10d), name, make) for name, make in makers.items()]


def before_future_waits(settle: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """Call `settle(future)` before any wait on a torch future, which would block in C++."""
    real_wait = torch._C.Future.wait

    def wait(future: Any) -> Any:
        settle(future)
        return real_wait(future)

    return patched(torch._C.Future, "wait", wait)
