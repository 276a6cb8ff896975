"""Hooks into the parts of a training loop, and what torch's wrappers know of their parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

from mplearn.torch_internals.hollow import is_hollow
from mplearn.torch_internals.patching import all_patched

_KEPT_INDICES = 64
_WRAPPERS = ("_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.")


class LoopListener(Protocol):
    """One rank's. A module counts only if no other module calls it."""

    in_module: bool

    def made_optimizer(self, optimizer: Optimizer) -> None: ...
    def made_ddp(self, ddp: DistributedDataParallel) -> None: ...
    def replaced(self, module: nn.Module) -> None: ...
    def fetched(self, dataset: Any, sampler: Any, indices: list[Any], number: int) -> None: ...
    def before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None: ...
    def before_backward(self, outputs: Any) -> None: ...
    def after_backward(self) -> None: ...
    def overflowed(self) -> None: ...
    def before_step(self, optimizer: Optimizer) -> None: ...
    def after_step(self, optimizer: Optimizer) -> None: ...


@contextlib.contextmanager
def listening(current: Callable[[], LoopListener | None]) -> Iterator[None]:
    # torch's global forward hooks would send every module down a slow path.
    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not (rank := current()) or rank.in_module:
            return real[call_module](module, *args, **kwargs)
        rank.in_module = True
        try:
            rank.before_forward(module, args, kwargs)
            return real[call_module](module, *args, **kwargs)
        finally:
            rank.in_module = False

    def run_backward(outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (rank := current()) or torch._C._current_graph_task_id() != -1:
            return real[run_backward](outputs, *args, **kwargs)
        was_in_module, rank.in_module = rank.in_module, True  # recomputation is no new forward pass
        try:
            rank.before_backward(outputs)
            return real[run_backward](outputs, *args, **kwargs)
        finally:
            rank.in_module = was_in_module
            rank.after_backward()

    def start_optimizer(optimizer: Optimizer) -> None:  # also for a copy of one
        real[start_optimizer](optimizer)
        if rank := current():
            rank.made_optimizer(optimizer)

    def start_ddp(ddp: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> None:
        real[start_ddp](ddp, *args, **kwargs)
        if rank := current():
            rank.made_ddp(ddp)

    def step_if_finite(scaler: Any, optimizer: Any, state: Any, /, *a: Any, **k: Any) -> Any:
        if (rank := current()) and any(map(Tensor.item, state["found_inf_per_device"].values())):
            rank.overflowed()
        return real[step_if_finite](scaler, optimizer, state, *a, **k)

    def restart(batches: Any, /, *args: Any, **kwargs: Any) -> None:
        vars(batches).pop("mplearn_indices", None)  # persistent workers keep one iterator
        real[restart](batches, *args, **kwargs)

    def next_index(batches: Any) -> Any:
        index = real[next_index](batches)
        if len(kept := vars(batches).setdefault("mplearn_indices", [])) < _KEPT_INDICES:
            kept += index if isinstance(index, list) else [index]
        return index

    def next_batch(batches: Any) -> Any:
        batch = real[next_batch](batches)
        if (rank := current()) and (indices := vars(batches).get("mplearn_indices")):
            rank.fetched(batches._dataset, batches._index_sampler, indices, batches._num_yielded)
        return batch

    def set_submodule(parent: nn.Module, name: str, new: nn.Module | None) -> None:
        if (old := vars(parent).get("_modules", {}).get(name)) is not None and (rank := current()):
            rank.replaced(old)

    def before_step(optimizer: Optimizer, *_: Any) -> None:
        if rank := current():
            rank.before_step(optimizer)

    def after_step(optimizer: Optimizer, *_: Any) -> None:
        if rank := current():
            rank.after_step(optimizer)

    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (nn.Module, "_call_impl", call_module),
        (torch.autograd, "_engine_run_backward", run_backward),
        (Optimizer, "_patch_step_function", start_optimizer),
        (DistributedDataParallel, "_ddp_init_helper", start_ddp),
        (torch.amp.GradScaler, "_maybe_opt_step", step_if_finite),
        (_BaseDataLoaderIter, "_reset", restart),
        (_BaseDataLoaderIter, "_next_index", next_index),
        (_BaseDataLoaderIter, "__next__", next_batch),
    ]
    real = {wrapper: getattr(owner, name) for owner, name, wrapper in wrappers}
    with (
        all_patched(wrappers),
        nn.modules.module.register_module_module_registration_hook(set_submodule),
        register_optimizer_step_pre_hook(before_step),
        register_optimizer_step_post_hook(after_step),
    ):
        yield


def has_overflowed(optimizer: Optimizer) -> bool:
    """A `GradScaler` calls a fused optimizer even then, and the kernel skips the step."""
    found = vars(optimizer).get("found_inf")
    return (
        isinstance(found, Tensor)
        and (values := values_of(found)) is not None
        and bool(values.any())
    )


def values_of(tensor: Tensor) -> Tensor | None:
    """The dense tensor with this rank's values, if there are any. Call it in `unobserved()`."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if (
        type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        or tensor.layout != torch.strided
        or not tensor.is_cpu
        or tensor.is_nested
        or tensor.is_quantized
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or not tensor.untyped_storage().nbytes()  # FSDP and ZeRO-3 free it
        or is_hollow(tensor)
    ):
        return None
    return tensor


def place_in_mesh(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Which shard of a DTensor this rank has, and the ranks that have the same one."""
    coordinate = hasattr(tensor, "placements") and tensor.device_mesh.get_coordinate()
    if not coordinate:
        return (), ()
    whole = [placement.is_replicate() for placement in tensor.placements]
    shard = tuple(at for at, is_whole in zip(coordinate, whole) if not is_whole)
    index = tuple(slice(None) if is_whole else at for at, is_whole in zip(coordinate, whole))
    return shard, tuple(tensor.device_mesh.mesh[index].reshape(-1).tolist())


def synchronized_by(ddp: DistributedDataParallel) -> tuple[list[Tensor], tuple[int, ...]]:
    """The parameters that it keeps equal, and on which ranks. None under post-local SGD."""
    if any(type(state).__name__ == "PostLocalSGDState" for _, state in ddp._comm_hooks):
        return [], ()
    try:
        return ddp._module_parameters, tuple(dist.get_process_group_ranks(ddp.process_group))
    except KeyError:  # the group has been destroyed
        return [], ()


def plain_name(name: str) -> str:
    """A parameter's name without what torch's wrappers add."""
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name.removeprefix("module.")
