"""Answer a program's `torch.cuda` calls from the simulated GPUs, and refuse what they cannot do."""

from __future__ import annotations

import contextlib
import functools
import sys
import uuid
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from mplearn.simulator import adapters, cuda_memory, cuda_rng, cuda_streams, loading
from mplearn.simulator.cuda_types import cuda_types
from mplearn.simulator.devices import Devices
from mplearn.simulator.dtensor_rng import random_dtensors
from mplearn.simulator.labels import Label, here, set_label
from mplearn.simulator.replacements import Answer, CurrentDevices, answered_by, replaced
from mplearn.torch_internals import gpu_paths, groups, meshes
from mplearn.torch_internals.efficient_attention import efficient_attention_on_cpu
from mplearn.torch_internals.operators import unobserved
from mplearn.torch_internals.patching import once_imported, patched
from mplearn.tracing.locations import owner_of

_GPU = SimpleNamespace(  # an A100's figures
    name="simulated GPU",
    total_memory=80 * 10**9,
    major=8,
    minor=0,
    multi_processor_count=108,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    clock_rate=1_410_000,  # kHz
    memory_clock_rate=1_593_000,
    memory_bus_width=5120,
    pci_domain_id=0,
    pci_device_id=0,
    shared_memory_per_block_optin=163 * 2**10,
    L2_cache_size=40 * 2**20,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_multiprocessor=164 * 2**10,
    regs_per_multiprocessor=2**16,
    gcnArchName="simulated GPU",
    is_integrated=0,
    is_multi_gpu_board=0,
)


def _nothing(devices: Devices, *args: Any, **kwargs: Any) -> None:
    pass


def _properties(devices: Devices, device: Any = None) -> SimpleNamespace:
    gpu = devices.index(device)
    memory = {"total_memory": int(devices.hardware.memory_bytes)} if devices.hardware else {}
    return SimpleNamespace(**vars(_GPU) | memory, uuid=uuid.UUID(int=gpu), pci_bus_id=gpu)


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"The simulator cannot simulate {what}. It runs tensors on the CPU and only keeps track of "
        "their devices, so it has no graphs or custom kernels. Put that code behind a flag, "
        "or run it on real GPUs with the backend nccl."
    )


# What the program is told. Each takes the rank's devices, then the call's own arguments.
_CUDA: dict[str, Callable[..., Any]] = {
    "is_available": lambda devices: True,
    "device_count": lambda devices: devices.count,
    "current_device": lambda devices: devices.current,
    "set_device": lambda devices, device: devices.choose(device),
    "get_device_name": lambda devices, device=None: _GPU.name,
    "get_device_properties": _properties,
    "get_device_capability": lambda devices, device=None: (_GPU.major, _GPU.minor),
    "is_bf16_supported": lambda devices, including_emulation=True: True,
    "is_tf32_supported": lambda devices: True,
    "get_arch_list": lambda devices: [f"sm_{_GPU.major}{_GPU.minor}"],
    "can_device_access_peer": lambda devices, device, peer_device: True,
    "is_initialized": lambda devices: devices.is_in_use,
    "_lazy_call": lambda devices, callable, **kwargs: callable(),
    "cudart": lambda devices: SimpleNamespace(cudaProfilerStart=int, cudaProfilerStop=int),
    **dict.fromkeys(["init", "ipc_collect", "set_sync_debug_mode", "_sleep"], _nothing),
    "get_sync_debug_mode": lambda devices: 0,
}
_ACCELERATOR: dict[str, Callable[..., Any]] = {
    **{name: _CUDA[name] for name in ("is_available", "device_count")},
    "current_accelerator": lambda devices, check_available=False: torch.device("cuda"),
    "current_device_index": _CUDA["current_device"],
    "set_device_index": _CUDA["set_device"],
}


def _accelerator(devices: Devices) -> torch.device:
    """Of torch's own code, only FSDP2 is told. It makes its default mesh from the answer."""
    file = sys._getframe(2).f_code.co_filename
    return torch.device("cuda" if owner_of(file) != "torch" or "_fully_shard" in file else "cpu")


def _enter_device(devices: Devices, context: Any) -> None:
    context.prev_idx = devices.current
    devices.current = devices.current if context.idx in (None, -1) else devices.index(context.idx)


def _exit_device(devices: Devices, context: Any, *exception: object) -> None:
    devices.current = context.prev_idx


def _note_host_tensor(current: CurrentDevices, tensor: Tensor) -> None:
    maker = sys._getframe(2)  # within a torch function it is the observer, which labels for itself
    while maker.f_back and maker.f_code.co_name in ("__call__", "__torch_dispatch__"):
        if owner_of(maker.f_code.co_filename) == "user":
            break
        maker = maker.f_back  # past the dispatch modes
    if current() and owner_of(maker.f_code.co_filename) == "user":
        with unobserved():
            set_label(tensor, Label(None, here()))


def _mesh_device_type(current: CurrentDevices, real: Any) -> property:
    def device_type(mesh: DeviceMesh) -> str:
        by_program = current() and owner_of(sys._getframe(1).f_code.co_filename) != "torch"
        return "cuda" if by_program and meshes.was_asked_for_cuda(mesh) else real.fget(mesh)

    return property(device_type)


def _start_cuda(devices: Devices) -> None:
    if owner_of(sys._getframe(2).f_code.co_filename) == "torch":  # it is about to use a real GPU
        _refuse("this use of CUDA")


_ADAPTED: list[tuple[Any, str, Callable[..., Any]]] = [
    (torch, "get_default_device", adapters.default_device),
    (torch, "set_default_tensor_type", adapters.default_tensor_type),
    (torch, "is_autocast_enabled", adapters.autocast_is_enabled),
    (torch, "get_autocast_dtype", adapters.cpu_for_cuda),
    (torch.amp, "custom_fwd", adapters.cpu_for_cuda),
    (torch.autocast, "__init__", adapters.autocast),
    (torch.amp.GradScaler, "__init__", adapters.grad_scaler),
    (nn.SyncBatchNorm, "forward", adapters.sync_batch_norm),
    (dist, "init_process_group", adapters.init_process_group),
    (dist, "split_group", adapters.split_group),
    (DistributedDataParallel, "__init__", adapters.ddp),
]
_FOR_TORCH_TOO: list[tuple[Any, str, Callable[..., Any]]] = [
    *cuda_streams.ANSWERS,
    *cuda_memory.ANSWERS,
    *cuda_rng.ANSWERS,
    (torch.cuda, "_lazy_init", _start_cuda),
    (torch._C, "_get_accelerator", _accelerator),
    (torch.cuda.nccl, "version", lambda _: (2, 28, 0)),  # for its log
    *(
        (torch.cuda.nvtx, name, _nothing)
        for name in ("range_push", "range_pop", "range_start", "range_end", "mark")
    ),
]
_ANSWERS = [
    *loading.ANSWERS,
    *(Answer(torch.cuda, name, give) for name, give in _CUDA.items()),
    *(Answer(torch.accelerator, name, give) for name, give in _ACCELERATOR.items()),
    *(Answer(*answer, for_torch=True) for answer in _FOR_TORCH_TOO),
    *(Answer(*answer, for_torch=True, adapts=True) for answer in _ADAPTED),
    *(
        Answer(context, name, give)
        for context in (torch.cuda.device, torch.accelerator.device_index)
        for name, give in (("__enter__", _enter_device), ("__exit__", _exit_device))
    ),
    *(Answer(torch.cuda.profiler, name, _nothing) for name in ("start", "stop")),
    Answer(torch, "get_device_module", adapters.device_module, adapts=True),
    Answer(torch.cuda.CUDAGraph, "__new__", lambda *a, **k: _refuse("torch.cuda.CUDAGraph")),
    Answer(torch.backends.cuda, "is_built", lambda _: True),
    Answer(torch.backends.cudnn, "is_available", lambda _: True),
    Answer(torch.backends.cudnn, "version", lambda _: 91000),
    Answer(dist, "is_nccl_available", lambda _: True),
]


@contextlib.contextmanager
def _fsdp1_adapted(package: Any) -> Iterator[None]:
    answer = Answer(package.FullyShardedDataParallel, "__init__", adapters.fsdp1, True, adapts=True)
    with (
        replaced([answer]),
        gpu_paths.fsdp1_on_cpu(package, lambda: torch.cuda.device_count() or 1),
    ):
        yield


@contextlib.contextmanager
def simulated_cuda(current: CurrentDevices) -> Iterator[None]:
    with (
        answered_by(current),
        replaced(_ANSWERS),
        once_imported("torch.distributed.fsdp", _fsdp1_adapted),
        loading.safetensors_adapted(),
        random_dtensors(current),
        efficient_attention_on_cpu(),
        cuda_rng.generator_classes(current),
        cuda_types(),
        cuda_streams.stream_hooks(current),
        groups.nccl_is_accepted(),
        gpu_paths.gpu_only_checks_lifted(),
        gpu_paths.cuda_version(
            lambda file: "12.8" if current() and owner_of(file) != "torch" else None
        ),
        gpu_paths.on_tensors_from_data(functools.partial(_note_host_tensor, current)),
        patched(DeviceMesh, "device_type", _mesh_device_type(current, DeviceMesh.device_type)),
    ):
        yield
