"""Private switches that code for GPUs trips over on a CPU."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mplearn.torch_internals.patching import once_imported, patched

# torch's process-wide switches, each as its getter and its setter.
SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], None]]] = [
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
_real_check_comm_hook = DistributedDataParallel._check_comm_hook


@contextlib.contextmanager
def gpu_only_checks_lifted() -> Iterator[None]:
    with (
        # A program that allows only a GPU's attention kernels would leave the CPU with none.
        patched(torch._C, "_set_sdp_use_math", lambda allowed: None),
        patched(
            DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda ddp, module: None
        ),
        patched(DistributedDataParallel, "_check_comm_hook", _check_comm_hook),
        patched(torch.cpu.Stream, "synchronize", lambda stream: None),
        once_imported("torch.distributed.checkpoint.staging", _staging_blocks),
        # It has no fused backward pass for a CPU. The unfused one runs anywhere.
        once_imported(
            "torch.nn.attention.flex_attention",
            lambda module: patched(module, "_validate_device", lambda *tensors: None),
        ),
    ):
        yield


def _staging_blocks(staging: Any) -> contextlib.AbstractContextManager[None]:
    """Checkpoints are copied to the host at once. The other way needs a GPU."""
    real = staging.DefaultStager.__init__

    def init(stager: Any, config: Any = None) -> None:
        blocking = {"use_pinned_memory": False, "use_non_blocking_copy": False}
        real(stager, dataclasses.replace(config or staging.StagingOptions(), **blocking))

    return patched(staging.DefaultStager, "__init__", init)


def _check_comm_hook(ddp: DistributedDataParallel, hook: Any) -> None:
    if not getattr(hook, "__name__", "").startswith("bf16_compress"):  # which asks for a CUDA build
        _real_check_comm_hook(ddp, hook)


@contextlib.contextmanager
def fsdp1_on_cpu(fsdp: Any, gpus_per_node: Callable[[], int]) -> Iterator[None]:
    handle_class = fsdp._flat_param.FlatParamHandle
    real_to_cpu = handle_class.to_cpu

    def to_cpu(handle: Any) -> Any:
        """It frees the memory that it has moved from. So the move must be a copy."""

        def move(device: torch.device) -> None:
            del handle.flat_param_to
            handle.flat_param.data = handle.flat_param.detach().cpu()
            handle.flat_param_to(handle.flat_param.dtype)  # makes its views anew

        handle.flat_param_to = move
        return real_to_cpu(handle)

    with (
        # It refuses `sync_module_states` for a module on the CPU.
        patched(fsdp._init_utils, "_check_module_states_for_sync_module_states", lambda _: None),
        # Hybrid sharding shards within a node.
        patched(fsdp._common_utils._FSDPDeviceHandle, "device_count", lambda _: gpus_per_node()),
        patched(handle_class, "to_cpu", to_cpu),
    ):
        yield


@contextlib.contextmanager
def cuda_version(version: Callable[[str], str | None]) -> Iterator[None]:
    """Have `torch.version.cuda` be `version(file)`, for the file that asks. None keeps the real one."""

    class Version(ModuleType):
        @property
        def cuda(self) -> str | None:
            return vars(self)["cuda"] or version(sys._getframe(1).f_code.co_filename)

        @cuda.setter
        def cuda(self, value: str | None) -> None:
            vars(self)["cuda"] = value

    torch.version.__class__ = Version
    try:
        yield
    finally:
        torch.version.__class__ = ModuleType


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
