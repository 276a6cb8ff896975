"""Where a rank's values lie in the whole model's tensors, as boxes of any number of dimensions.

A shard is some ranges of some dimensions. ZeRO then flattens it and cuts it anywhere, which in a
matrix leaves the end of one row, some whole rows, and the start of another.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from mplearn.parallel.modules import ShardSpec


class Box(NamedTuple):
    key: str  # the whole tensor's name
    offsets: tuple[int, ...]  # of its first element
    values: Tensor  # a view, so loading writes through it


def boxes_of(
    key: str, values: Tensor, first: int, shape: Sequence[int], specs: Sequence[ShardSpec]
) -> list[Box]:
    """`values` are the elements, from `first` on, of a flattened shard that has `shape`."""
    boxes = [Box(key, *found) for found in _unflatten(values, first, shape)]
    for spec in specs:  # one dimension at a time, from offsets in the shard to those in the whole
        boxes = [part for box in boxes for part in _place(box, spec)]
    return boxes


def _unflatten(
    values: Tensor, first: int, shape: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    if not shape:
        yield (), values.view(())
        return
    row = math.prod(shape[1:])
    head = min(-first % row, len(values))
    tail = (len(values) - head) % row
    for run in values.split([head, len(values) - head - tail, tail]):
        if len(run) >= row:
            yield (first // row, *[0] * len(shape[1:])), run.view(-1, *shape[1:])
        elif len(run):  # a part of one row is the same problem, with one dimension fewer
            for offsets, part in _unflatten(run, first % row, shape[1:]):
                yield (first // row, *offsets), part.unsqueeze(0)
        first += len(run)


def _place(box: Box, spec: ShardSpec) -> Iterator[Box]:
    (key, at, values), dim = box, spec.dim % box.values.dim()
    starts = itertools.accumulate(map(len, spec.ranges), initial=0)  # within the shard
    for start, part in zip(starts, spec.ranges):
        low, high = max(at[dim], start), min(at[dim] + values.size(dim), start + len(part))
        if low < high:
            offsets = (*at[:dim], part.start + low - start, *at[dim + 1 :])
            yield Box(key, offsets, values.narrow(dim, low - at[dim], high - low))
