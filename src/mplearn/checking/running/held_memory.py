"""The memory that a module keeps alive, wherever it has put its tensors."""

from __future__ import annotations

import gc
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def local_gradient(tensor: Tensor) -> Tensor | None:
    gradient = tensor.grad
    if isinstance(tensor, DTensor) and isinstance(gradient, DTensor):
        gradient = gradient.redistribute(placements=tensor.placements)  # as its optimizer would
    return None if gradient is None else local(gradient).to_dense().clone()


def held_bytes(module: nn.Module) -> int:
    storages: dict[int, int] = {}
    pending: list[Any] = [module]
    visited: dict[int, Any] = {}
    while pending:
        item = pending.pop()
        if id(item) in visited or isinstance(item, type | ModuleType | BuiltinFunctionType):
            continue
        visited[id(item)] = item
        if isinstance(item, Tensor):
            if item.layout == torch.strided:
                storage = local(item).untyped_storage()
                storages[storage.data_ptr()] = storage.nbytes()
        elif isinstance(item, FunctionType):  # its globals belong to everyone
            pending += [item.__closure__, item.__defaults__, item.__kwdefaults__]
        else:
            pending += gc.get_referents(item)
    return sum(storages.values())


def view_of_more(module: nn.Module) -> str | None:
    """A parameter that keeps a larger tensor alive, if there is one."""
    pieces = ((name, local(parameter)) for name, parameter in module.named_parameters())
    return next((name for name, p in pieces if p.untyped_storage().nbytes() > p.nbytes), None)
