"""The bytes of its storage that a tensor covers."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mplearn.torch_internals.operators import unobserved


class Region(NamedTuple):
    start: int
    end: int  # the byte after the last
    itemsize: int
    shape: tuple[int, ...] = ()  # only if there may be gaps between `start` and `end`
    strides: tuple[int, ...] = ()

    @classmethod
    def of(cls, tensor: Tensor) -> Region:
        itemsize = tensor.itemsize
        start = int(tensor.storage_offset()) * itemsize
        if tensor.is_contiguous():  # as an empty tensor always is
            return cls(start, start + tensor.numel() * itemsize, itemsize)
        shape, strides = tuple(tensor.shape), tensor.stride()
        reach = sum((size - 1) * stride for size, stride in zip(shape, strides))
        return cls(start, start + (reach + 1) * itemsize, itemsize, shape, strides)

    def overlaps(self, other: Region) -> bool:
        if max(self.start, other.start) >= min(self.end, other.end):
            return False
        if self == other or not (self.shape or other.shape):
            return True
        # Strided views can interleave without touching, so try it out.
        unit, start = math.gcd(self.itemsize, other.itemsize), min(self.start, other.start)
        with unobserved():
            size = (max(self.end, other.end) - start) // unit
            taken = torch.zeros(size, dtype=torch.bool, device="cpu")
            self._within(taken, start, unit).fill_(True)
            return bool(other._within(taken, start, unit).any())

    def contains(self, other: Region) -> bool:
        return self == other or (
            not self.shape and self.start <= other.start < other.end <= self.end
        )

    def _within(self, memory: Tensor, start: int, unit: int) -> Tensor:
        offset, width = (self.start - start) // unit, self.itemsize // unit
        if not self.shape:
            return memory[offset : (self.end - start) // unit]
        strides = [stride * width for stride in self.strides]
        return memory.as_strided((*self.shape, width), (*strides, 1), offset)
