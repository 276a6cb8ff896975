"""A rank's own tensors: the memory that its module keeps alive, and the peak during a step."""

import gc
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mplearn.performance.meter import current_meter
from mplearn.performance.usage import Kernel, MemoryLevel
from mplearn.torch_internals.lazy_copies import storage_key


def local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def local_gradient(tensor: Tensor, copy: bool = True) -> Tensor | None:
    gradient = tensor.grad
    if isinstance(tensor, DTensor) and isinstance(gradient, DTensor):
        gradient = gradient.redistribute(placements=tensor.placements)  # as its optimizer would
    if gradient is None:
        return None
    dense = local(gradient).to_dense()
    return dense.clone() if copy else dense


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
                storages[storage_key(storage)] = storage.nbytes()
        elif isinstance(item, FunctionType):  # its globals belong to everyone
            pending += [item.__closure__, item.__defaults__, item.__kwdefaults__]
        else:
            pending += gc.get_referents(item)
    return sum(storages.values())


def view_of_more(module: nn.Module) -> str | None:
    """A parameter that keeps a larger tensor alive, if there is one."""
    pieces = ((name, local(parameter)) for name, parameter in module.named_parameters())
    return next((name for name, p in pieces if p.untyped_storage().nbytes() > p.nbytes), None)


@dataclass(frozen=True)
class Peak:
    bytes: int
    held_bytes: int  # the part that the module held before the step
    saved_bytes: int  # the part that autograd keeps for backward
    phase: str


def peak_since_restart(held_bytes: int) -> Peak | None:
    """On a rank: `held_bytes`, plus the most that memory has grown. None if nothing is measured.

    Growth is what counts, since the rank also holds the whole reference and everyone's inputs.
    """
    meter = current_meter()
    if meter is None:
        return None
    steps = meter.usage()._steps
    levels = [(place, step) for place, step in enumerate(steps) if isinstance(step, MemoryLevel)]
    place, highest = max(levels, key=lambda pair: pair[1].live)
    growth = highest.live - levels[0][1].live
    # A kernel's outputs are allocated before it runs, so the next kernel is the one that needs them.
    nearest = (*steps[place:], *reversed(steps[:place]))
    phase = next((step.phase for step in nearest if isinstance(step, Kernel)), "forward")
    return Peak(held_bytes + growth, held_bytes, min(highest.saved, growth), phase)
