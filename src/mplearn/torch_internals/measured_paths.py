"""Private switches that a measured run on simulated GPUs needs."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.parallel import DistributedDataParallel, distributed

from mplearn.torch_internals.hollow import hollow_tensor, is_hollow
from mplearn.torch_internals.operators import unobserved
from mplearn.torch_internals.patching import all_patched, once_imported, patched

_META = torch.device("meta")


def foreach_by_default(is_on_gpu: Callable[[Tensor], bool]) -> Any:
    """On a GPU an optimizer updates all parameters at once, with temporaries as large as all."""
    optimizer: Any = importlib.import_module("torch.optim.optimizer")
    real = optimizer._get_foreach_kernels_supported_devices

    def devices() -> list[str]:
        with unobserved():
            are_on_gpu = all(map(is_on_gpu, sys._getframe(1).f_locals.get("params", ())))
        return [*real(), "meta", *["cpu"] * are_on_gpu]

    return patched(optimizer, "_get_foreach_kernels_supported_devices", devices)


@contextlib.contextmanager
def wrappers_on_meta(on_offloading: Callable[[], None]) -> Iterator[None]:
    """Let DDP and FSDP2 train a model that stays on `meta`, with inputs that are there too."""
    real_verify = distributed._verify_param_shape_across_processes
    real_forward = DistributedDataParallel._pre_forward

    def verify(group: Any, parameters: list[Tensor], *args: Any) -> Any:
        return None if parameters[0].is_meta else real_verify(group, parameters, *args)

    def pre_forward(ddp: Any, *args: Any, **kwargs: Any) -> Any:
        if ddp.device_type == "meta" and not isinstance(ddp.reducer, _SameBuckets):
            ddp.reducer = _SameBuckets(ddp.reducer)
        return real_forward(ddp, *args, **kwargs)

    with (
        patched(distributed, "_verify_param_shape_across_processes", verify),
        patched(DistributedDataParallel, "_pre_forward", pre_forward),
        once_imported("torch.distributed.fsdp", lambda fsdp: _fsdp_on_meta(fsdp, on_offloading)),
    ):
        yield


class _SameBuckets:
    """To rebuild its buckets, DDP would send their indices through a meta tensor."""

    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer

    def _rebuild_buckets(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)


def _fsdp_on_meta(fsdp: Any, on_offloading: Callable[[], None]) -> Any:
    modules = fsdp._fully_shard
    state_class, collectives = modules._fsdp_state.FSDPState, modules._fsdp_collectives
    group_class, handle_class = (
        modules._fsdp_param_group.FSDPParamGroup,
        fsdp._flat_param.FlatParamHandle,
    )
    real_forward, real_validate = (
        state_class._root_pre_forward,
        group_class._validate_no_meta_params,
    )
    real_handle, real_init = collectives._get_device_handle, handle_class.init_flat_param_attributes
    is_fed_meta = False

    def root_pre_forward(state: Any, module: Any, args: Any, kwargs: Any) -> Any:
        nonlocal is_fed_meta  # no other rank runs before `validate` has read it
        is_fed_meta = any(isinstance(x, Tensor) and x.is_meta for x in (*args, *kwargs.values()))
        return real_forward(state, module, args, kwargs)

    def validate(group: Any) -> None:
        if isinstance(group.offload_policy, fsdp.CPUOffloadPolicy):
            on_offloading()
        if not is_fed_meta:  # then the program has forgotten `to_empty`
            return real_validate(group)
        for each in (group, *group.fsdp_params):
            each.device = _META
        return None

    def init_attributes(handle: Any) -> None:  # FSDP1's
        if handle._offload_params:
            on_offloading()
        real_init(handle)

    return all_patched(
        [
            (state_class, "_root_pre_forward", root_pre_forward),
            (group_class, "_validate_no_meta_params", validate),
            (
                collectives,
                "_get_device_handle",
                lambda kind: real_handle(kind.replace("meta", "cpu")),
            ),
            (handle_class, "init_flat_param_attributes", init_attributes),
        ]
    )


def fake_mode_replaced(takes_over: Callable[[str], bool]) -> Any:
    """`FakeTensorMode` does nothing if `takes_over(file)`, for the file that enters it."""
    real_enter, real_exit = FakeTensorMode.__enter__, FakeTensorMode.__exit__
    entered: dict[int, list[bool]] = {}

    def enter(mode: Any) -> Any:
        frame: Any = sys._getframe(1)
        frame = frame.f_back if frame.f_globals["__name__"] == "contextlib" else frame
        entered.setdefault(id(mode), []).append(is_real := not takes_over(frame.f_code.co_filename))
        return real_enter(mode) if is_real else mode

    def leave(mode: Any, *exception: Any) -> None:
        if (entered.get(id(mode)) or [True]).pop():
            real_exit(mode, *exception)

    return all_patched([(FakeTensorMode, "__enter__", enter), (FakeTensorMode, "__exit__", leave)])


@contextlib.contextmanager
def hollow_tensors_pickled_empty() -> Iterator[None]:
    """Only the shape and the dtype are saved or sent."""
    real = Tensor._reduce_ex_internal

    def reduce(tensor: Tensor, protocol: int) -> Any:
        with unobserved():
            if type(tensor) is Tensor and is_hollow(tensor):
                return hollow_tensor, (tuple(tensor.shape), tensor.dtype)
        return real(tensor, protocol)

    with (
        patched(Tensor, "_reduce_ex_internal", reduce),
        torch.serialization.safe_globals([hollow_tensor]),
    ):
        yield
