"""One call of a torch function on a rank, and who made it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from mplearn.torch_internals.function_modes import storage_of
from mplearn.torch_internals.observing import tensors_in
from mplearn.tracing.locations import owner_of


def in_torch(names: str) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.dirname(torch.__file__), name) for name in names.split())


# These files only pass a call on.
_RELAYS = in_torch("overrides.py _tensor.py functional.py nn/functional.py utils/_device.py")
# These act for the program: a layer's mistakes are those of whoever feeds it.
_AGENTS = in_torch("nn/modules/ utils/data/")
# These move a tensor to their mesh's device, if they find it elsewhere.
_MOVERS = in_torch("distributed/tensor/ distributed/fsdp/")
_NOT_MOVERS = in_torch("distributed/fsdp/_flat_param.py distributed/fsdp/_state_dict_utils.py")
_MESHES = in_torch("distributed/device_mesh.py distributed/_mesh_layout.py")  # always on the host
_SERIALIZERS = in_torch("serialization.py")
# In these functions `.to(cpu)` means the host. Elsewhere torch may have read "cpu" from a GPU tensor.
_OFFLOADERS = (
    "_iterate_state_dict",
    "_common_unshard_post_state_dict_hook",
    "consolidate_state_dict",
)
_COPIERS = in_torch("distributed/optim/zero_redundancy_optimizer.py")  # to where their caller says
_KEEPS_SHARDS = in_torch("distributed/fsdp/_fully_shard/")  # its way back to the GPU is not seen


class TorchCall:
    is_placed = False  # whether the call says where its result goes
    label: Any = None  # where its result goes, once `Devices` has found out

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType
    ) -> None:
        self.function, self.args, self.kwargs = function, tuple(args), dict(kwargs)
        self.name: str = getattr(function, "__name__", "")
        if self.name in ("__get__", "__set__"):  # a property, such as `x.device`
            owner = function.__self__  # type: ignore[attr-defined]
            self.name = getattr(owner, "__name__", "")
        self.tensors = tensors_in([*self.args, *self.kwargs.values()])
        while caller.f_back and (
            caller.f_code.co_filename in _RELAYS or caller.f_code.co_name == "__torch_function__"
        ):
            caller = caller.f_back
        if caller.f_code.co_filename in _COPIERS:
            while caller.f_back and "_recursive_copy_to_device" in caller.f_code.co_qualname:
                caller = caller.f_back
        self._file, self._caller = caller.f_code.co_filename, caller.f_code.co_name
        self.by_user, self.by_program = _whose(self._file)

    @property
    def by_mover(self) -> bool:
        return self._file.startswith(_MOVERS) and self._file not in _NOT_MOVERS

    @property
    def by_offloader(self) -> bool:
        return self._caller in _OFFLOADERS

    @property
    def means_host(self) -> bool:
        """Whether the CPU, as this call's destination, cannot stand for a GPU."""
        if self.name == "cpu":
            return not self._file.startswith(_KEEPS_SHARDS)
        return self.by_user or (self.name == "to" and (self.by_program or self.by_offloader))

    @property
    def by_mesh(self) -> bool:
        return self._file in _MESHES

    @property
    def by_serializer(self) -> bool:
        return self._file in _SERIALIZERS

    def call(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def is_input(self, tensor: Tensor) -> bool:
        """Whether `tensor` is one of the arguments, or a view of one."""
        storage = storage_of(tensor)
        return storage is not None and any(storage is storage_of(given) for given in self.tensors)


@functools.lru_cache(maxsize=4096)
def _whose(file: str) -> tuple[bool, bool]:
    by_user = owner_of(file) != "torch"
    return by_user, by_user or file.startswith(_AGENTS)
