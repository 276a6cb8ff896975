"""Parts of torch that look for a GPU themselves, adapted to the simulated ones.

Each adapter takes the real function and the rank's devices, then the call's own arguments.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mplearn.parallel import copy_to_group, reduce_from_group
from mplearn.simulator.cuda_types import CudaTensorType
from mplearn.simulator.devices import Devices
from mplearn.simulator.labels import label_of
from mplearn.simulator.streams import HOST
from mplearn.torch_internals.function_modes import default_device_in_force
from mplearn.torch_internals.groups import is_bound, note_bound

_CPU = torch.device("cpu")


def cpu_for_cuda(real: Any, devices: Devices, *args: Any, **kwargs: Any) -> Any:
    """For mixed precision, which is told a kind of device and no tensor."""

    def swap(value: Any) -> Any:
        return "cpu" if isinstance(value, str) and value.startswith("cuda") else value

    return real(*map(swap, args), **{name: swap(value) for name, value in kwargs.items()})


def device_module(real: Any, devices: Devices, device: Any = None) -> Any:
    return real("cuda" if device is None else device)


def default_device(real: Any, devices: Devices) -> torch.device:
    return torch.empty(0).device  # as torch finds it, but this file is told the label


def default_tensor_type(real: Any, devices: Devices, kind: Any) -> None:
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        kind = getattr(torch.cuda, kind.removeprefix("torch.cuda."))
    on_gpu = isinstance(kind, CudaTensorType)
    real(kind.on_cpu if on_gpu else kind)
    if on_gpu or default_device_in_force():
        torch.set_default_device("cuda" if on_gpu else None)


def autocast_is_enabled(real: Any, devices: Devices, device_type: str = "cuda") -> bool:
    return cpu_for_cuda(real, devices, device_type)


def autocast(
    real: Any,
    devices: Devices,
    context: Any,
    device_type: str,
    dtype: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    default = torch.float16 if device_type == "cuda" else None
    cpu_for_cuda(real, devices, context, device_type, dtype or default, *args, **kwargs)


def grad_scaler(
    real: Any, devices: Devices, scaler: Any, device: str = "cuda", *args: Any, **kwargs: Any
) -> None:
    cpu_for_cuda(real, devices, scaler, device, *args, **kwargs)


def init_process_group(
    real: Any, devices: Devices, *args: Any, device_id: Any = None, **kwargs: Any
) -> None:
    if device_id is not None:
        devices.chosen = devices.index(device_id)
        if not args and kwargs.get("backend") is None:
            kwargs["backend"] = "nccl"
    real(*args, **kwargs)
    if device_id is not None:
        note_bound(dist.group.WORLD)


def split_group(
    real: Any,
    devices: Devices,
    parent_pg: Any = None,
    split_ranks: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """NCCL splits a communicator. The same groups can be made anew, by their members alone."""
    if not (split_ranks and is_bound(dist.group.WORLD)):  # type: ignore[arg-type]
        return real(parent_pg, split_ranks, *args, **kwargs)  # which raises
    members = dist.get_process_group_ranks(parent_pg)
    dist.barrier(parent_pg)  # every member of the parent must make the call
    for ranks in split_ranks:
        if dist.get_rank(parent_pg) in ranks:
            backend = dist.get_backend(parent_pg)
            chosen = [members[rank] for rank in ranks]
            return dist.new_group(chosen, backend=backend, use_local_synchronization=True)
    return None


def ddp(
    real: Any,
    devices: Devices,
    wrapper: Any,
    module: nn.Module,
    device_ids: Any = None,
    output_device: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """DDP sees a module on the CPU, for which it would refuse `device_ids`."""
    parameters: list[Tensor] = list(module.parameters())
    devices.check_placement(kwargs.get("process_group"), "DistributedDataParallel", parameters)
    real(wrapper, module, None, None, *args, **kwargs)
    # It is commonly built on a side stream, with no wait. Its broadcast counts as finished.
    devices.streams.wait_stream(HOST, devices.streams.current(devices.current), takes_time=False)
    if (label := label_of(parameters[0])) and label.gpu is not None:
        wrapper.device = torch.device("cuda", label.gpu)
    if device_ids:
        _move_inputs(wrapper, devices.index(device_ids[0]))


def fsdp1(real: Any, devices: Devices, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """FSDP1 runs on the CPU if it is told to."""
    call = inspect.signature(real).bind(wrapper, *args, **kwargs)
    module, asked = call.arguments["module"], call.arguments.get("device_id")
    call.arguments["device_id"] = _CPU
    if asked is _CPU:  # it is wrapping a submodule
        return real(*call.args, **call.kwargs)
    gpu = devices.index(asked)
    if asked is not None:
        module._apply(lambda tensor: tensor if tensor.is_meta else tensor.cuda(gpu))
    real(*call.args, **call.kwargs)
    return _move_inputs(wrapper, gpu)


def _move_inputs(wrapper: nn.Module, gpu: int) -> None:
    wrapper.register_forward_pre_hook(
        lambda _, *inputs: tree_map_only(Tensor, lambda x: x.cuda(gpu), inputs), with_kwargs=True
    )


def sync_batch_norm(real: Any, devices: Devices, norm: nn.SyncBatchNorm, x: Tensor) -> Tensor:
    """torch has it only as GPU kernels. This is the same arithmetic, with other messages."""
    if not (norm.training and dist.is_initialized()):
        return real(norm, x)
    rows = x.movedim(1, -1).reshape(-1, x.size(1)).to(torch.promote_types(x.dtype, torch.float32))
    sums = torch.stack([rows.sum(0), rows.square().sum(0), torch.full_like(rows.sum(0), len(rows))])
    total, squares, count = copy_to_group(
        reduce_from_group(sums, norm.process_group), norm.process_group
    )
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if norm.running_mean is not None and norm.running_var is not None:
        assert norm.num_batches_tracked is not None
        steps = int(norm.num_batches_tracked.add_(1))
        weight = 1 / steps if norm.momentum is None else norm.momentum
        for running, now in (
            (norm.running_mean, mean),
            (norm.running_var, variance * count / (count - 1)),
        ):
            running.lerp_(now.detach().to(running.dtype), weight)
    y = (x.movedim(1, -1) - mean) * torch.rsqrt(variance + norm.eps)
    y = y if norm.weight is None else y * norm.weight
    return (y if norm.bias is None else y + norm.bias).movedim(-1, 1).to(x.dtype).contiguous()
