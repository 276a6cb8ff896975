"""Private switches that code for GPUs trips over on a CPU."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mplearn.torch_internals.patching import patched

# torch's process-wide switches, each as its getter and its setter.
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], None]]] = [
    *(
        (getattr(torch._C, f"_get_{name}_sdp_enabled"), getattr(torch._C, f"_set_sdp_use_{name}"))
        for name in ("flash", "mem_efficient", "math", "cudnn")
    ),
    (
        lambda: (
            torch._C._get_deterministic_algorithms(),
            torch._C._get_deterministic_algorithms_warn_only(),
        ),
        lambda both: torch._C._set_deterministic_algorithms(both[0], warn_only=both[1]),
    ),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
]
_GETTERS = [get for get, _ in _SWITCHES]


def switches() -> list[Any]:
    return list(map(operator.call, _GETTERS))


def set_switches(settings: list[Any]) -> None:
    if settings != switches():
        for (_, set_one), setting in zip(_SWITCHES, settings):
            set_one(setting)


@contextlib.contextmanager
def gpu_only_checks_lifted() -> Iterator[None]:
    with (
        # A program that allows only a GPU's attention kernels would leave the CPU with none.
        patched(torch._C, "_set_sdp_use_math", lambda allowed: None),
        patched(
            DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda ddp, module: None
        ),
    ):
        yield


def fsdp1_checks_lifted(fsdp: Any) -> contextlib.AbstractContextManager[None]:
    """It refuses `sync_module_states` for a module on the CPU."""
    return patched(fsdp._init_utils, "_check_module_states_for_sync_module_states", lambda _: None)


def profiler_refused(refuse: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Call `refuse` before a profiler starts. There is one in a process, and two starts crash it."""
    real = torch.autograd.profiler.profile._prepare_trace

    def prepare(profile: Any) -> None:
        refuse()
        real(profile)

    return patched(torch.autograd.profiler.profile, "_prepare_trace", prepare)


@contextlib.contextmanager
def on_tensors_from_data(note: Callable[[Tensor], None]) -> Iterator[None]:
    """Hear of those that a function mode misses: `from_numpy`, `torch.Tensor([...])` and its kin."""

    def lift_fresh(tensor: Tensor) -> Tensor:
        note(tensor)
        return tensor

    library: Any = torch._C._dispatch_library("IMPL", "aten", "", __file__, 0)
    try:
        library.impl("lift_fresh", torch._C.DispatchKey.BackendSelect, lift_fresh, False)
        yield
    finally:
        library.reset()
