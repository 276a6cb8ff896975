"""Where a rank's values lie in the whole model's tensors, as rectangles.

Tensor parallelism gives a rank some rows or columns of a matrix. ZeRO then cuts that shard's
elements anywhere, which leaves the end of one row, some whole rows, and the start of another.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from mplearn.parallel.modules import ShardSpec


class Box(NamedTuple):
    key: str  # the whole tensor's name
    offsets: tuple[int, ...]  # of the first element, in the whole tensor
    values: Tensor  # a view, so loading writes through it


def boxes_of(
    key: str, values: Tensor, first: int, shape: Sequence[int], specs: Sequence[ShardSpec]
) -> Iterator[Box]:
    """`values` are the elements, from `first` on, of a flattened shard that has `shape`."""
    ((dim, ranges, _),) = specs or [ShardSpec(0, (range(shape[0]),), None)]
    starts = list(itertools.accumulate(map(len, ranges), initial=0))  # within the shard
    for corner, rectangle in _rectangles(values, first, shape):
        for start, part in zip(starts, ranges):
            low = max(corner[dim], start)
            high = min(corner[dim] + rectangle.size(dim), start + len(part))
            if low < high:
                offsets = (*corner[:dim], part.start + low - start, *corner[dim + 1 :])
                yield Box(key, offsets, rectangle.narrow(dim, low - corner[dim], high - low))


def _rectangles(
    values: Tensor, first: int, shape: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    if len(shape) == 1:
        yield (first,), values
        return
    _, width = shape
    head = min(-first % width, len(values))
    tail = (len(values) - head) % width
    for run in values.split([head, len(values) - head - tail, tail]):
        if len(run):
            yield divmod(first, width), run.view(-1, min(len(run), width))
            first += len(run)
