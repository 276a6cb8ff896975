"""Answer a program's questions about GPU memory.

torch builds `memory_allocated`, `memory_stats` and their kin on the few functions here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from mplearn.simulator.allocator import GpuMemory
from mplearn.simulator.devices import Devices

_summary = torch.cuda.memory_summary


def _memory(devices: Devices, device: Any = None) -> GpuMemory:
    return devices.kernels.memory(devices.index(device))


def _free_and_total(devices: Devices, device: Any = None) -> tuple[int, int]:
    total = torch.cuda.get_device_properties(devices.index(device)).total_memory
    return max(0, total - _memory(devices, device).reserved), total


def _resize(devices: Devices, storage: Any, size: int) -> Any:
    devices.kernels.resize(storage, size)
    return storage


def _set_fraction(devices: Devices, fraction: float, device: Any = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    _memory(devices, device).fraction = fraction


def _asks(question: Callable[[GpuMemory], Any]) -> Callable[..., Any]:
    return lambda devices, device=None: question(_memory(devices, device))


_COMMON: dict[str, Callable[..., Any]] = {
    "empty_cache": lambda devices: devices.kernels.empty_cache(),
    "reset_peak_memory_stats": _asks(GpuMemory.reset_peaks),
    "reset_accumulated_memory_stats": _asks(GpuMemory.reset_totals),
}
_CUDA: dict[str, Callable[..., Any]] = _COMMON | {
    "memory_stats_as_nested_dict": _asks(GpuMemory.statistics),
    "memory_summary": lambda devices, device=None, abbreviated=False: _summary(
        devices.index(device), abbreviated
    ),
    "mem_get_info": _free_and_total,
    "set_per_process_memory_fraction": _set_fraction,
    "get_per_process_memory_fraction": _asks(lambda memory: memory.fraction),
}
_ACCELERATOR: dict[str, Callable[..., Any]] = _COMMON | {
    "memory_stats": lambda devices, device=None: torch.cuda.memory_stats(device),
    "get_memory_info": _free_and_total,
}

# Each answer takes the rank's devices, then the call's own arguments.
ANSWERS: list[tuple[Any, str, Callable[..., Any]]] = [
    (module, name, answer)
    for package, answers in ((torch.cuda, _CUDA), (torch.accelerator, _ACCELERATOR))
    for module in (package, package.memory)
    for name, answer in answers.items()
    if hasattr(module, name)
] + [(torch.UntypedStorage, "resize_", _resize)]
