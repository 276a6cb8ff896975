"""Find a rank's first values in the reference's tensors.

`compare` writes each element's place into its value. A script draws its own values, and many repeat:
zeros and ones, cloned layers, and most values in 16 bits. So there may be several answers, or none.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

_RUN = 6  # so many values in a row do not repeat by chance, even in 16 bits
_MOST_BLOCKS = 256


class ShardPlace(NamedTuple):
    """Some elements of a rank's tensor, and those of one reference tensor that they stand for."""

    owner: int
    mine: Tensor
    where: Tensor


class Atlas:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._indices: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}

    def blocks(self, values: Tensor) -> list[ShardPlace]:
        """Every block of a reference tensor that equals `values`. Most shards are one."""
        mine, found = torch.arange(values.numel()), []
        largest = values.max()
        for owner, whole in enumerate(self._tensors):
            if not (whole == largest).any():  # a quick way to rule out most
                continue
            for shaped in [whole] if whole.dim() == values.dim() else []:
                found += [ShardPlace(owner, mine, where) for where in _blocks(shaped, values)]
            if whole.dim() != values.dim() and values.squeeze().dim() <= 1:
                where_flat = _blocks(whole.flatten(), values.flatten())
                found += [ShardPlace(owner, mine, where) for where in where_flat]
        return found

    def elements(self, values: Tensor) -> list[ShardPlace]:
        """For a shard that is fused, transposed, padded or part of a flat buffer.

        An element is left out unless its place is sure.
        """
        if not self._tensors:
            return []
        flat = values.flatten()
        places = torch.full(flat.shape, -1)
        for order, by_columns in itertools.product(_orders(values), (False, True)):
            self._anchor(flat, order, places, _RUN, by_columns)
        # A single value is evidence only if it cannot be a stranger's, such as random padding.
        if torch.isin(flat[flat != 0], self._all).all():
            self._anchor(flat, torch.arange(len(flat)), places, 1, False)
        for order in _orders(values):
            places[order] = self._filled(flat[order], places[order])
        owners = self._owner_of(places)
        return [
            ShardPlace(owner, mine, places[mine] - self._starts[owner])
            for owner in owners[places >= 0].unique().tolist()
            for mine in [(owners == owner).nonzero().flatten()]
        ]

    def has(self, values: Tensor) -> Tensor:
        return torch.isin(values, self._all)

    @cached_property
    def _all(self) -> Tensor:
        return torch.cat([torch.empty(0).double(), *(tensor.flatten() for tensor in self._tensors)])

    @cached_property
    def _starts(self) -> Tensor:
        return torch.tensor([0, *(tensor.numel() for tensor in self._tensors)]).cumsum(0)

    def _owner_of(self, places: Tensor) -> Tensor:
        return torch.bucketize(places, self._starts, right=True) - 1

    def _anchor(
        self, flat: Tensor, order: Tensor, places: Tensor, run: int, by_columns: bool
    ) -> None:
        """Place each run of values that the reference has only once."""
        if len(flat) < run or len(self._all) < run or (places >= 0).all():
            return
        keys, positions = self._index(run, by_columns)
        mine = _hashes(flat[order], run)
        first = torch.searchsorted(keys, mine)
        is_unique = torch.searchsorted(keys, mine, right=True) - first == 1
        hits, starts = is_unique.nonzero().flatten(), positions[first[is_unique]]
        theirs = self._order(by_columns)
        for offset in range(run):
            element = order[hits + offset]
            # A run of one value repeats where two tensors meet, and so says nothing of its own.
            is_new = (places[element] < 0) & self._is_distinctive[theirs[starts + offset]]
            places[element[is_new]] = theirs[starts + offset][is_new]

    @cached_property
    def _is_distinctive(self) -> Tensor:
        differs = self._all[1:] != self._all[:-1]
        edge = torch.tensor([True])
        return torch.cat([edge, differs]) & torch.cat([differs, edge])

    def _index(self, run: int, by_columns: bool) -> tuple[Tensor, Tensor]:
        if (run, by_columns) not in self._indices:
            self._indices[run, by_columns] = _hashes(self._all[self._order(by_columns)], run).sort()
        return self._indices[run, by_columns]

    def _order(self, by_columns: bool) -> Tensor:
        return self._column_order if by_columns else torch.arange(len(self._all))

    @cached_property
    def _column_order(self) -> Tensor:
        pairs = zip(self._tensors, self._starts)
        return torch.cat([start + _orders(tensor)[-1] for tensor, start in pairs])

    def _filled(self, values: Tensor, places: Tensor) -> Tensor:
        """Place the elements between two placed ones, if the reference has them between those too."""
        known, at = places >= 0, torch.arange(len(places))
        before = at.where(known, 0).cummax(0).values
        after = at.where(known, len(at) - 1).flip(0).cummin(0).values.flip(0)
        guess = places[before] + at - before
        fits = known[before] & known[after] & (places[after] - places[before] == after - before)
        fits &= self._all[guess.clamp(0, len(self._all) - 1)] == values
        return guess.where(fits & ~known, places)


def is_constant(values: Tensor) -> bool:
    return bool((values == values.flatten()[0]).all())


def _blocks(whole: Tensor, block: Tensor) -> Iterator[Tensor]:
    room = [big - small for big, small in zip(whole.shape, block.shape)]
    if min(room, default=0) < 0:
        return
    if is_constant(block):  # it would fit anywhere, so try where shards usually begin
        if not (whole == block.flatten()[0]).any():
            return
        starts = [
            sorted({*range(0, spare + 1, size), *range(spare, -1, -size)})
            for spare, size in zip(room, block.shape)
        ]
        corners = list(itertools.islice(itertools.product(*starts), _MOST_BLOCKS))
    else:
        is_corner = torch.tensor(True)
        for index in torch.stack(torch.unravel_index(_probes(block), block.shape), 1).tolist():
            window = tuple(slice(i, i + spare + 1) for i, spare in zip(index, room))
            is_corner = is_corner & (whole[window] == block[tuple(index)])
            if not is_corner.any():
                return
        corners = is_corner.nonzero()[:_MOST_BLOCKS].tolist()
    positions = torch.arange(whole.numel()).view(whole.shape)
    for corner in corners:
        window = tuple(slice(start, start + size) for start, size in zip(corner, block.shape))
        if whole[window].equal(block):
            yield positions[window].flatten()


def _probes(block: Tensor) -> Tensor:
    """Its rarest values, which few blocks share."""
    return torch.stack([block.argmax(), block.argmin()])


def _orders(values: Tensor) -> list[Tensor]:
    """The elements by rows and, for a matrix, by columns."""
    by_rows = torch.arange(values.numel())
    return [by_rows, by_rows.view(values.shape).T.flatten()] if values.dim() == 2 else [by_rows]


def _hashes(values: Tensor, run: int) -> Tensor:
    """One for each `run` values in a row."""
    bits = (values + 0.0).view(torch.int64)  # which makes -0.0 zero
    hashes = torch.zeros(len(bits) - run + 1, dtype=torch.int64)
    for offset in range(run):
        hashes = (hashes ^ (hashes >> 29)) * 6364136223846793005 + bits[offset:][: len(hashes)]
    return hashes
