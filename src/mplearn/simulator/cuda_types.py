"""Classes that only a CUDA build of torch has: `torch.cuda.FloatTensor` and kin, and NCCL's options."""

from __future__ import annotations

import contextlib
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mplearn.torch_internals.patching import all_patched

_KINDS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


class CudaTensorType(type):
    on_cpu: Any
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        return cls.on_cpu(*args).cuda(device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.is_cuda and instance.dtype == cls.dtype


def _tensor_type(name: str) -> CudaTensorType:
    on_cpu = getattr(torch, name)
    members = {"on_cpu": on_cpu, "dtype": on_cpu.dtype, "is_cuda": True, "__module__": "torch.cuda"}
    return CudaTensorType(name, (), members)


_TENSOR_TYPES = [_tensor_type(f"{kind}Tensor") for kind in _KINDS]


class ProcessGroupNCCL:
    """Its options tune NCCL, and change no result."""

    NCCLConfig = SimpleNamespace

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream, self.config = is_high_priority_stream, SimpleNamespace()


def cuda_types() -> contextlib.AbstractContextManager[None]:
    nccl = (dist, "ProcessGroupNCCL", getattr(dist, "ProcessGroupNCCL", ProcessGroupNCCL))
    return all_patched([nccl, *((torch.cuda, kind.__name__, kind) for kind in _TENSOR_TYPES)])
