"""How a call's buffers lie in memory."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from mplearn.torch_internals.operators import Request, unobserved

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Density(IntEnum):
    CONTIGUOUS = 0
    CHANNELS_LAST = 1
    PERMUTED = 2  # one block of memory in another order, as a transpose is
    GAPS = 3  # as in a column slice. An expanded tensor counts too


class Arrangement(NamedTuple):
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    density: Density = Density.CONTIGUOUS
    # The dimensions from the outermost in memory, starting at the first that is out of place. They
    # are counted from the end, without those of size 1, so that a shard's order is its whole's.
    order: tuple[int, ...] = ()

    @property
    def has_whole_rows(self) -> bool:
        """Whether dimension 0 is the outermost in memory."""
        return not self.order or self.shape[0] == 1 or self.strides[0] == max(self.strides)


class Strides(NamedTuple):
    form: str  # "all_gather", "all_gather_single", "all_gather_single_coalesced", ...
    inputs: tuple[Arrangement, ...]
    outputs: tuple[Arrangement, ...]


def strides_of(request: Request) -> Strides | None:
    """None if every buffer is contiguous."""
    buffers = request.inputs + request.outputs
    if all(buffer.layout != torch.strided or buffer.is_contiguous() for buffer in buffers):
        return None
    form = request.kind + "_single" * request.packed + "_coalesced" * request.coalesced
    with unobserved():
        sides = [tuple(map(_arrangement, side)) for side in (request.inputs, request.outputs)]
    return Strides(form, *sides)


def _arrangement(buffer: Tensor) -> Arrangement:
    shape, strides = tuple(buffer.shape), buffer.stride()
    if buffer.is_contiguous():
        return Arrangement(shape, strides)
    squeezed = buffer.squeeze()
    order = sorted(range(-squeezed.dim(), 0), key=squeezed.stride, reverse=True)
    if not squeezed.permute(order).is_contiguous():
        return Arrangement(shape, strides, Density.GAPS)
    while order[0] == -len(order):
        del order[0]
    memory_format = _CHANNELS_LAST.get(buffer.dim(), torch.contiguous_format)
    is_channels_last = buffer.is_contiguous(memory_format=memory_format)
    density = Density.CHANNELS_LAST if is_channels_last else Density.PERMUTED
    return Arrangement(shape, strides, density, tuple(order))
