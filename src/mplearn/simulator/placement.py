"""Check that what the ranks communicate lies where their backend needs it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from mplearn.layout import Cluster
from mplearn.simulator.devices import Devices
from mplearn.simulator.labels import Label, label_of
from mplearn.tracing.hazards import Hazard
from mplearn.tracing.locations import Location

_SET_DEVICE = (
    "Begin with torch.cuda.set_device(LOCAL_RANK), and keep the rank's tensors on that GPU. "
    'Until then "cuda" means cuda:0, on every rank.'
)


def on_simulated_gpu(tensors: list[Tensor]) -> bool:
    """What DDP, FSDP2 and DTensor make has no label. Where there are GPUs, it is on one."""
    return Label(None) not in map(label_of, tensors)


class GpuUse(NamedTuple):
    """A rank's first NCCL call on a GPU."""

    place: tuple[int, str]  # the node, and its own name for the GPU
    gpu: Label
    rank: int
    call: str
    location: Location


def shared_gpus(uses: Iterable[GpuUse]) -> Iterator[Hazard]:
    first_users: dict[tuple[int, str], int] = {}
    for place, gpu, rank, call, location in uses:
        if (other := first_users.setdefault(place, rank)) != rank:
            message = f"This {call} uses {gpu}, and so does rank {other} on the same node."
            fails_on = 'NCCL, with "Duplicate GPU detected"'
            yield Hazard("device", (rank,), location, message + gpu.origin(), fails_on, _SET_DEVICE)


def _physical(gpu: int) -> str:
    """A rank may choose its GPU by hiding the others."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return (visible[gpu] if gpu < len(visible) else "") or str(gpu)


class Placement:
    """One rank's."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.uses: dict[Label, GpuUse] = {}

    def hazards(
        self,
        devices: Devices,
        group: dist.ProcessGroup | None,
        call: str,
        tensors: Iterable[Tensor],
        location: Location,
    ) -> Iterator[Hazard]:
        rank, backend = devices.rank, str(dist.get_backend(group))
        labels = list(dict.fromkeys(filter(None, map(label_of, tensors))))
        if "object" in call:  # torch itself puts these on the current GPU
            labels = [Label(devices.current)] if backend == "nccl" else []
        for label in labels:
            if problem := self._problem(devices, backend, call, label):
                message, fails_on, fix = problem
                yield Hazard("device", (rank,), location, message + label.origin(), fails_on, fix)
            elif label.gpu is not None and backend != "gloo" and label not in self.uses:
                place = self._cluster.node_of(rank), _physical(label.gpu)
                self.uses[label] = GpuUse(place, label, rank, call, location)

    def _problem(
        self, devices: Devices, backend: str, call: str, label: Label
    ) -> tuple[str, str, str] | None:
        if label.gpu is None:
            fix = (
                "Put it on the rank's device, even if it is only a scalar or a count: "
                "`device=x.device`."
            )
            message = f"This {call} gets a tensor on the CPU, and its group uses NCCL."
            return (message, "NCCL, which raises; gloo passes", fix) if backend == "nccl" else None
        if backend == "gloo":
            message = f"This {call} gets a tensor on a GPU, and gloo cannot send or receive those."
            is_transfer = "send" in call or "recv" in call
            return (message, "gloo with GPUs", 'Use the backend "nccl".') if is_transfer else None
        if devices.chosen not in (None, label.gpu):
            mine = Label(devices.chosen)
            message = f"This {call} gets a tensor on {label}, but the rank's GPU is {mine}."
            return message, "NCCL, which raises or hangs", _SET_DEVICE
        return None
