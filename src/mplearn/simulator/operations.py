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
from mplearn.tracing.locations import owner_of

_TORCH = os.path.dirname(torch.__file__)
# These files only pass a call on.
_RELAYS = tuple(
    os.path.join(_TORCH, *name.split("/"))
    for name in (
        "overrides.py",
        "_tensor.py",
        "functional.py",
        "nn/functional.py",
        "utils/_device.py",
    )
)
# These act for the program: a layer's mistakes are those of whoever feeds it.
_AGENTS = tuple(os.path.join(_TORCH, *name.split("/")) for name in ("nn/modules/", "utils/data/"))
# These move a tensor to their mesh's device, if they find it elsewhere.
_MOVERS = tuple(os.path.join(_TORCH, "distributed", name, "") for name in ("tensor", "fsdp"))


class TorchCall:
    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType
    ) -> None:
        self.function, self.args, self.kwargs = function, tuple(args), dict(kwargs or {})
        self.name: str = getattr(function, "__name__", "")
        if self.name in ("__get__", "__set__"):  # a property, such as `x.device`
            owner = function.__self__  # type: ignore[attr-defined]
            self.name = getattr(owner, "__name__", "")
        self.tensors = self.tensors_in([*self.args, *self.kwargs.values()])
        while caller.f_back and (
            caller.f_code.co_filename in _RELAYS or caller.f_code.co_name == "__torch_function__"
        ):
            caller = caller.f_back
        self._file = caller.f_code.co_filename
        self.by_user, self.by_program = _whose(self._file)

    @property
    def by_mover(self) -> bool:
        return self._file.startswith(_MOVERS)

    @property
    def by_serializer(self) -> bool:
        return self._file == os.path.join(_TORCH, "serialization.py")

    def call(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def is_input(self, tensor: Tensor) -> bool:
        """Whether `tensor` is one of the arguments, or a view of one."""
        storage = storage_of(tensor)
        return storage is not None and any(storage is storage_of(given) for given in self.tensors)

    @staticmethod
    def tensors_in(value: Any) -> list[Tensor]:
        if isinstance(value, Tensor):
            return [value]
        if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            nested = (item for item in value if isinstance(item, Tensor | list | tuple))
            return [tensor for item in nested for tensor in TorchCall.tensors_in(item)]
        return []


@functools.lru_cache(maxsize=4096)
def _whose(file: str) -> tuple[bool, bool]:
    by_user = owner_of(file) != "torch"
    return by_user, by_user or file.startswith(_AGENTS)
