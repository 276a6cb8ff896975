"""A receiver must know a tensor's shape and dtype before it arrives. This is how it learns them.

The first call with a given sort of batch sends a header before each activation. Reading a header makes
the host wait, so both ends remember what it said, and later calls send none.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str
)
_MOST_DIMENSIONS = 13
_REMEMBERED_CALLS = 256


class TensorMeta(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool  # if not, no gradient will come back

    @classmethod
    def of(cls, tensor: Tensor) -> TensorMeta:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad)

    @classmethod
    def read(cls, header: Tensor) -> TensorMeta:
        dtype, requires_grad, dimensions, *sizes = header.tolist()
        return cls(tuple(sizes[:dimensions]), _DTYPES[dtype], bool(requires_grad))

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)

    def __str__(self) -> str:
        return f"{list(self.shape)} {self.dtype}{' with a gradient' * self.requires_grad}"


KnownShapes = dict[tuple[int, int], TensorMeta]  # by boundary and microbatch


def header_for(tensor: Tensor | None, device: torch.device) -> Tensor:
    """Given None, a blank one to receive into."""
    numbers = []
    if tensor is not None:
        meta = TensorMeta.of(tensor)
        if len(meta.shape) > _MOST_DIMENSIONS:
            raise ValueError(f"At most {_MOST_DIMENSIONS} dimensions can be sent. Flatten {meta}.")
        numbers = [_DTYPES.index(meta.dtype), meta.requires_grad, len(meta.shape), *meta.shape]
    return integers(numbers + [0] * (3 + _MOST_DIMENSIONS - len(numbers)), device)


def integers(numbers: Sequence[int], device: torch.device) -> Tensor:
    """Numbers for other ranks to read, which they could not do on `meta`."""
    return torch.tensor(
        numbers, dtype=torch.int64, device="cpu" if device.type == "meta" else device
    )


def check_unchanged(what: str, tensor: Tensor, expected: TensorMeta) -> None:
    if (found := TensorMeta.of(tensor)) != expected:
        raise ValueError(
            f"{what} is {found}, but was {expected} for an earlier batch of the same shape, and other "
            "ranks expect that again. Build the Pipeline with remember_shapes=False."
        )


class ShapeCache:
    """What crossed each boundary in earlier calls. Its two ends saw the same, so they always agree."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._calls: dict[Hashable, KnownShapes] = {}
        self._varying: set[int] = set()

    def recall(self, call: Hashable) -> KnownShapes:
        known = self._calls.get(call, {})
        return {key: meta for key, meta in known.items() if key[0] not in self._varying}

    def learn(self, call: Hashable, shapes: KnownShapes, sizes: Sequence[int]) -> None:
        if not self._enabled or call in self._calls:
            return
        # If microbatches of one size gave different shapes, these depend on values: never trust them.
        by_size: dict[tuple[int, int], TensorMeta] = {}
        for (boundary, microbatch), meta in shapes.items():
            if by_size.setdefault((boundary, sizes[microbatch]), meta) != meta:
                self._varying.add(boundary)
        self._calls[call] = shapes
        if len(self._calls) > _REMEMBERED_CALLS:
            del self._calls[next(iter(self._calls))]
