"""A few of a tensor's values stand for it, so that a look costs the same for any size."""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mplearn.torch_internals.training_loop import values_of

Sample = bytes  # of float64 numbers. It is empty if the tensor has no values

_SAMPLED = 64
_CHECKED = 16_384


def sample(tensor: Tensor) -> Sample:
    values = values_of(tensor)
    if values is None or not values.is_floating_point():
        return b""
    return array("d", _spread(values, _SAMPLED).tolist()).tobytes()


def checksum(tensors: Iterable[Tensor]) -> int | None:
    """It reads more values than a sample, since batches can be mostly padding."""
    total = 0
    for tensor in tensors:
        if (values := values_of(tensor)) is None:
            return None
        copy = _spread(values, _CHECKED).clone(memory_format=torch.contiguous_format)
        total = zlib.crc32(copy.view(torch.uint8).numpy().data, total)
    return total


def _spread(tensor: Tensor, wanted: int) -> Tensor:
    size = tensor.numel()
    step = size // wanted | 1  # odd, so that it does not stay in one column
    if tensor.is_contiguous():
        return tensor.as_strided((-(-size // step),), (step,))
    return tensor.reshape(-1)[::step]


def numbers(values: Sample) -> np.ndarray[Any, Any]:
    return np.frombuffer(values)


def largest(values: Sample) -> float:
    return float(abs(numbers(values)).max(initial=0))


def gap(a: Sample, b: Sample) -> float:
    """The largest difference. It is infinite if only one side is a finite number."""
    if len(a) != len(b):
        return np.inf
    x, y = numbers(a), numbers(b)
    with np.errstate(all="ignore"):
        differences = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, abs(x - y))
    return float(np.nan_to_num(differences, nan=np.inf, posinf=np.inf).max(initial=0))


def looks_random(values: Sample) -> bool:
    """Zeros, ones, an identity matrix or a ramp can be equal on two ranks by chance. This cannot."""
    x = numbers(values).tolist()
    is_ramp = len(x) > 4 and sorted(x) in (x, x[::-1])
    return len(set(x)) > max(1, len(x) // 2) and not is_ramp and bool(np.isfinite(x).all())


def are_proportional(a: Sample, b: Sample) -> bool:
    """Whether one is the other times a positive factor."""
    if len(a) != len(b) or len(numbers(a)) < 3 or not (looks_random(a) and looks_random(b)):
        return False
    return bool(abs(numbers(a) / largest(a) - numbers(b) / largest(b)).max() < 1e-5)
