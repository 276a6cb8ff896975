"""A saved or pickled tensor comes back on the simulated GPU that it was on, as on real GPUs."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from mplearn.layout import Cluster
from mplearn.simulator.devices import Devices
from mplearn.simulator.labels import Label, here
from mplearn.simulator.operations import in_torch
from mplearn.simulator.replacements import Answer, replaced
from mplearn.torch_internals import serialization
from mplearn.torch_internals.observing import tensors_in
from mplearn.torch_internals.operators import unobserved
from mplearn.torch_internals.patching import once_imported
from mplearn.tracing.hazards import Hazard
from mplearn.tracing.locations import is_machinery, nearest_line, owner_of, walk

_RELAYS = in_torch(
    "serialization.py storage.py distributed/distributed_c10d.py distributed/c10d_logger.py"
)
_FAILS_ON = "GPUs, where that GPU can run out of memory; CPUs pass"
_AS_SAVED = "A tensor comes back on the GPU that it was on."
# By how the tensors got there: why, and the fix.
_ADVICE = {
    "load": (_AS_SAVED, 'Pass `map_location="cpu"` to `torch.load`, or the rank\'s own GPU.'),
    "pickle": (_AS_SAVED, "Move them to the CPU with `.cpu()` before they are sent or pickled."),
    "asked": (
        "The call names that GPU.",
        'Name the rank\'s own GPU, as in `f"cuda:{local_rank}"`, or load onto "cpu".',
    ),
}


def _device_of(storage: Any) -> str | None:
    label = getattr(storage, "mplearn_label", None)
    return label and ("cpu" if label.gpu is None else str(label))


def _gpu_of(storage: Any) -> str | None:
    return None if (device := _device_of(storage)) == "cpu" else device


def _place(devices: Devices, storage: Any, device: Any, how: str) -> Any:
    on_host = not isinstance(device, int) and torch.device(device).type != "cuda"
    storage.mplearn_label = label = Label(None if on_host else devices.index(device), here())
    if label.gpu is not None:
        devices.loads.setdefault((label.gpu, label.made_at or nearest_line()), how)
    return storage


def _caller() -> tuple[bool, bool]:
    """Whether the program loads, rather than torch for its own needs, and whether it unpickles."""
    files = [frame.f_code.co_filename for frame in walk(sys._getframe(1))]
    owners = (owner_of(file) for file in files if not (file in _RELAYS or is_machinery(file)))
    first = next((owner for owner in owners if owner != "python"), "torch")
    return first != "torch", _RELAYS[1] in files


def _load(
    real: Any, devices: Devices, f: Any, map_location: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if str(map_location) == "meta":
        return real(f, map_location, *args, **kwargs)
    by_program, unpickles = _caller()

    def restore(storage: Any, saved: str | None) -> Any:
        device: Any = saved if by_program else None
        how = "pickle" if unpickles else "load"
        if isinstance(map_location, str | torch.device):
            device, how = map_location, "asked"
        elif isinstance(map_location, dict):
            device = map_location.get(saved or "cpu", device)
        elif map_location and (moved := map_location(storage, saved or "cpu")) is not None:
            return _place(devices, moved, _device_of(moved) or "cpu", "asked")
        if device == "meta":
            return torch.UntypedStorage(storage.nbytes(), device="meta")
        return storage if device is None else _place(devices, storage, device, how)

    loaded = real(f, serialization.Restoring(f, restore), *args, **kwargs)
    with unobserved():
        devices.kernels.placed(tensors_in(tree_leaves(loaded)))  # so that they are counted
    return loaded


def _moved_storage(real: Any, devices: Devices, storage: Any, *, device: Any, **kwargs: Any) -> Any:
    """For `map_location=lambda storage, _: storage.cuda(gpu)`."""
    if torch.device(device).type != "cuda":
        return real(storage, device=device, **kwargs)
    with unobserved():
        copy = storage.clone()
    copy.mplearn_label = Label(devices.index(device), here())
    return copy


def _restored_storage(real: Any, devices: Devices, storage: Any, location: str) -> Any:
    return storage.to(device=location) if location.startswith("cuda") else real(storage, location)


def _safe_open(
    real: Any, devices: Devices, filename: Any, framework: str, device: Any = "cpu", **kwargs: Any
) -> Any:
    """safetensors moves the tensors itself. For it, "cuda" is always cuda:0."""
    if isinstance(device, int) or str(device).startswith("cuda"):
        gpu = devices.index(0 if device == "cuda" else device)
        devices.loads.setdefault((gpu, nearest_line()), "asked")
    return real(filename, framework, device, **kwargs)


_ADAPTED: list[tuple[Any, str, Callable[..., Any]]] = [
    (torch, "load", _load),
    (torch.UntypedStorage, "to", _moved_storage),
    (torch.serialization, "default_restore_location", _restored_storage),
    (
        torch.serialization,
        "_get_restore_location",
        lambda real, _, map_location: serialization.restorer(real, map_location),
    ),
    (
        torch.serialization,
        "_save",
        lambda real, _, *args: serialization.save_with_devices(real, _device_of, *args),
    ),
    (
        torch.TypedStorage,
        "__reduce__",
        lambda real, _, storage: serialization.pickled_with_device(real, storage, _gpu_of),
    ),
]
ANSWERS = [Answer(*answer, for_torch=True, adapts=True) for answer in _ADAPTED]


@contextlib.contextmanager
def safetensors_adapted() -> Iterator[None]:
    def adapted(module: Any) -> contextlib.AbstractContextManager[None]:
        return replaced([Answer(module, "safe_open", _safe_open, adapts=True)])

    with once_imported("safetensors", adapted), once_imported("safetensors.torch", adapted):
        yield


def misplaced_loads(devices: Devices, cluster: Cluster) -> Iterator[Hazard]:
    """Judged when the rank has returned, since it may load before it chooses its GPU."""
    own = set() if devices.chosen is None else {devices.chosen}
    if not own or devices.count > cluster.ranks_per_node:  # it may have several
        own |= devices.used
    hides_the_others = len(os.environ.get("CUDA_VISIBLE_DEVICES", ",").split(",")) == 1
    for (gpu, location), how in devices.loads.items():
        mine = own or {gpu if how == "asked" else cluster.local_rank(devices.rank)}
        if gpu not in mine and cluster.ranks_per_node > 1 and not hides_the_others:
            why, fix = _ADVICE[how]
            message = f"This puts tensors on cuda:{gpu}, which is not this rank's GPU.\n{why}"
            yield Hazard("device", (devices.rank,), location, message, _FAILS_ON, fix)
