"""Decide which elements of the reference each of the ranks' tensors stands for."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from mplearn.checking.verifying.locating import Atlas, ShardPlace, is_constant
from mplearn.checking.verifying.records import TensorHistory

_EXACT = 1e-5
_ALIKE = 0.5  # the cosine from which a wrong gradient still shows whose it is
_TELLING = 4  # fewer elements than this are often parallel by chance


class Holding(NamedTuple):
    """The part of a rank's tensor that lies in one tensor of the reference."""

    history: TensorHistory
    mine: Tensor
    where: Tensor


class Placements:
    """By first values. Where several places have those, by how the tensor trains, and then by name."""

    def __init__(
        self,
        reference: Sequence[TensorHistory],
        held: Sequence[TensorHistory],
        steps: int,
        tolerance: float,
    ) -> None:
        self._reference, self._steps, self._tolerance = reference, steps, tolerance
        self._atlas = Atlas([history.values for history in reference])
        self._course = cache(self._course_of)
        self.holdings: dict[TensorHistory, list[Holding]] = defaultdict(list)  # by reference
        self.twins: dict[TensorHistory, list[Tensor]] = defaultdict(list)  # places that fit as well
        self.foreign: list[TensorHistory] = []  # their first values are not the reference's
        self.unplaced: dict[
            TensorHistory, Tensor
        ] = {}  # the other elements that have no sure place
        for rank in sorted({history.rank for history in held}):
            self._place_all([history for history in held if history.rank == rank])

    def _place_all(self, held: list[TensorHistory]) -> None:
        named: dict[str, tuple[TensorHistory, ShardPlace]] = {}  # those that lie in one parameter
        options = {history: self._atlas.blocks(history.values) for history in held}
        # The surest first, since their names help to place the others.
        for history in sorted(held, key=lambda h: (is_constant(h.values), len(options[h]) != 1)):
            blocks, places = options[history], []
            if not is_constant(history.values) and len(blocks) <= 1:
                places = blocks or self._atlas.elements(history.values)
            if not _is_mostly_placed(history, places):
                places = self._choose(history, blocks or self._clones(history), named) or places
            self._keep(history, places)
            is_named = len(places) == 1 and history.names and self._reference[places[0].owner].names
            if is_named and not is_constant(history.values):
                named[history.name] = history, places[0]

    def _keep(self, history: TensorHistory, places: list[ShardPlace]) -> None:
        values = history.values.flatten()
        left = torch.ones(len(values), dtype=torch.bool)
        for place in places:
            left[place.mine] = False
        # Padding never gets a gradient.
        gradients = [history.gradient(number) != 0 for number in range(1, self._steps + 1)]
        left &= torch.stack(gradients).any(0) | (not history.learns)
        if left.any() and not _is_mostly_placed(history, places) and self._is_foreign(values[left]):
            self.foreign.append(history)
            return
        if left.any():
            self.unplaced[history] = values[left]
        for place in places:
            holding = Holding(history, place.mine, place.where)
            self.holdings[self._reference[place.owner]].append(holding)

    def _is_foreign(self, values: Tensor) -> bool:
        """In 16 bits the reference has nearly every value, so there only long runs could tell."""
        is_coarse = bool((values.half() == values).all() or (values.bfloat16() == values).all())
        is_varied = len(values.unique()) > 8
        return bool(self._atlas.has(values).double().mean() < 0.9) or (is_coarse and is_varied)

    def _clones(self, history: TensorHistory) -> list[ShardPlace]:
        """A fused or transposed shard of cloned layers is in no one place, but in each of them."""
        if is_constant(history.values):
            return []
        return [
            place._replace(owner=owner)
            for owner, whole in enumerate(self._reference)
            if whole.start.size >= history.start.size / 2
            and torch.isin(history.values.flatten()[:8], whole.values).all()
            for place in Atlas([whole.values]).elements(history.values)
            if _is_mostly_placed(history, [place])
        ]

    def _choose(
        self,
        history: TensorHistory,
        options: list[ShardPlace],
        named: dict[str, tuple[TensorHistory, ShardPlace]],
    ) -> list[ShardPlace]:
        beside = self._beside_its_weight(history, named)
        options = [*beside, *options]
        if not options:
            return []
        expected = self._expected_name(history, named)
        for option in (each for each in options if expected in self._reference[each.owner].names):
            if self._distance(history, option)[0] < _EXACT:
                return [option]
        errors, cosines = zip(*(self._distance(history, option) for option in options))
        by_fit = sorted(
            range(len(options)),
            key=lambda i: (errors[i], expected not in self._reference[options[i].owner].names),
        )
        if fitting := [options[i] for i in by_fit if errors[i] <= self._tolerance]:
            for option in fitting:
                self.twins[self._reference[option.owner]].append(option.where)
            return fitting[:1]
        # It trains like none of them, so it is wrong. A mere guess at its place must not say how.
        is_guess = is_constant(history.values)
        for i in sorted(range(len(options)), key=lambda i: -cosines[i]):
            whole = self._reference[options[i].owner]
            is_sure = i < len(beside) or not is_guess or whole.start.shape == history.start.shape
            is_likely = expected in whole.names if expected else cosines[i] > _ALIKE or not is_guess
            is_parallel = cosines[i] > 1 - self._tolerance and history.start.size >= _TELLING
            if is_likely and (is_sure or is_parallel):
                return [options[i]]
        return []

    def _beside_its_weight(
        self, history: TensorHistory, named: dict[str, tuple[TensorHistory, ShardPlace]]
    ) -> list[ShardPlace]:
        """A bias has the rows that its layer's weight has, however those were picked."""
        layer, _, own = history.name.rpartition(".")
        if own != "bias" or (sibling := named.get(f"{layer}.weight".lstrip("."))) is None:
            return []
        weight, place = sibling
        theirs = self._reference[place.owner]
        name = theirs.name.removesuffix("weight") + "bias"
        owners = [i for i, whole in enumerate(self._reference) if name in whole.names]
        if not owners or weight.start.ndim != 2 or len(weight.start) != history.start.size:
            return []
        mine, rows = place.mine // weight.start.shape[1], place.where // theirs.start.shape[-1]
        mine, rows = torch.stack([mine, rows]).unique(dim=1)
        bias = self._reference[owners[0]].values.flatten()
        fits = len(mine) == history.start.size and rows.max() < len(bias)
        return (
            [ShardPlace(owners[0], mine, rows)]
            if fits and bias[rows].equal(history.values.flatten())
            else []
        )

    def _expected_name(
        self, history: TensorHistory, named: dict[str, tuple[TensorHistory, ShardPlace]]
    ) -> str | None:
        """A pipeline stage may number its layers anew, so rename it as its nearest neighbour is."""
        if not history.names:
            return None
        own = history.name.split(".")
        pairs = [
            (name.split("."), self._reference[place.owner].name.split("."))
            for name, (_, place) in named.items()
        ]
        pairs.sort(key=lambda pair: -_shared_parts(pair[0], own))
        guess = None
        if all(mine == theirs for mine, theirs in pairs):
            guess = own
        elif shared := _shared_parts(pairs[0][0], own):
            mine, theirs = pairs[0]
            rest = len(mine) - shared
            guess = [*theirs[:-rest], *own[shared:]] if theirs[-rest:] == mine[-rest:] else None
        name = ".".join(guess or [])
        return name if any(name in whole.names for whole in self._reference) else None

    def _course_of(self, history: TensorHistory, by_gradient: bool) -> Tensor:
        """Its gradient in each step, or else how far it has moved after each."""
        numbers, start = range(1, self._steps + 1), history.weights(0)
        rows = [history.gradient(n) if by_gradient else history.weights(n) - start for n in numbers]
        return torch.stack(rows).nan_to_num(0, 0, 0)

    def _distance(self, history: TensorHistory, place: ShardPlace) -> tuple[float, float]:
        """The relative error over all steps, and the cosine in the first."""
        by_gradient = history.learns and not any(
            s.is_completed_later for s in history.steps.values()
        )
        mine = self._course(history, by_gradient)[:, place.mine]
        theirs = self._course(self._reference[place.owner], by_gradient)[:, place.where]
        error = (mine - theirs).norm() / torch.maximum(mine.norm(), theirs.norm())
        cosine = mine[0] @ theirs[0] / (mine[0].norm() * theirs[0].norm())
        return float(error.nan_to_num(0)), float(cosine.nan_to_num(0))


def _shared_parts(a: list[str], b: list[str]) -> int:
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b))))


def _is_mostly_placed(history: TensorHistory, places: list[ShardPlace]) -> bool:
    """Of the values that can be told apart. A flat buffer's zeros and ones do not count."""
    values = history.values.flatten()
    varied = torch.cat([torch.tensor([False]), values[1:] != values[:-1]])
    return bool(places) and 2 * sum(int(varied[place.mine].sum()) for place in places) >= int(
        varied.sum()
    )
