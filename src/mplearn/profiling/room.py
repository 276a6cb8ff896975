"""Refuse a point that this machine cannot hold."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from mplearn.errors import UsageError
from mplearn.launch import capacity
from mplearn.profiling.sweeps import Point
from mplearn.wording import format_bytes

_HEADROOM = 1.25  # an allowance for what no meter counts: workspaces, buffers and fragmentation
_PROCESS_BYTES = 200e6  # and one for a worker before it has any tensor


def check_room(point: Point, peaks: Sequence[float], backend: str) -> None:
    """Refuse a point whose ranks would need these `peaks`, if that is too much."""
    if backend == "nccl":
        needed, where = _HEADROOM * max(peaks), "on each GPU"
        room = min(torch.cuda.get_device_properties(i).total_memory for i in range(point.ranks))
    else:
        needed, where = _HEADROOM * sum(peaks) + _PROCESS_BYTES * point.ranks, "in all"
        room = capacity.free_memory()
    if needed > room:
        raise UsageError(
            f"{point.describe()} needs {format_bytes(needed)} or more {where}, and this machine has "
            f"{format_bytes(room)}. Use smaller sizes, or the backend sim, which allocates nothing."
        )
