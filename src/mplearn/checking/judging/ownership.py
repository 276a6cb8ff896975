"""Work out which elements of the reference each rank's numbers stand for."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Shard

from mplearn.checking.layouts import Layout, piece
from mplearn.checking.report import Explanation, Finding
from mplearn.checking.running.ranks import Observation, Parameter
from mplearn.checking.running.reference import Reference
from mplearn.checking.running.stash import Stored
from mplearn.checking.running.tagged_init import read_places
from mplearn.wording import format_list, format_ranks

DROPS_REMAINDER = "Slices of `size // ranks` drop the remainder; `tensor_split` drops nothing."
CHUNK = 2**16  # elements that are judged at a time, so that temporary tensors stay small
_SHOWN_NAMES = 3


@dataclass(frozen=True)
class Claim:
    """A rank's values for some elements of one of the reference's tensors."""

    rank: int
    where: Tensor  # positions in the flattened tensor
    values: Tensor  # as many; zeros where the rank has no gradient at all

    @property
    def size(self) -> int:
        return len(self.where)

    def chunks(self) -> Iterator[Claim]:
        if self.size <= CHUNK:
            yield self
            return
        for start in range(0, self.size, CHUNK):
            yield self._slice(start, min(start + CHUNK, self.size))

    def _slice(self, start: int, end: int) -> Claim:
        return Claim(self.rank, self.where[start:end], self.values[start:end])


class _StoredClaim(Claim):
    """A stretch of a parameter that is in files. Nothing of it stays in memory between uses."""

    def __init__(self, rank: int, parameter: Parameter, stretch: range, first_place: int) -> None:
        vars(self).update(rank=rank)
        self._parameter, self._stretch, self._first_place = parameter, stretch, first_place

    @property
    def size(self) -> int:
        return len(self._stretch)

    @property
    def where(self) -> Tensor:
        return read_places(self._of(self._parameter.values)).sub_(self._first_place)

    @property
    def values(self) -> Tensor:
        gradient = self._parameter.gradient
        return _flat(None, self.size) if gradient is None else self._of(gradient).double()

    def _of(self, tensor: Tensor) -> Tensor:
        return tensor.flatten()[self._stretch.start : self._stretch.stop]

    def _slice(self, start: int, end: int) -> Claim:
        part = _StoredClaim(self.rank, self._parameter, self._stretch[start:end], self._first_place)
        return Claim(self.rank, part.where, part.values)


def chunks(claims: Iterable[Claim]) -> Iterator[Claim]:
    return (chunk for claim in claims for chunk in claim.chunks())


def format_names(names: Sequence[str]) -> str:
    if len(names) > _SHOWN_NAMES:
        names = [*names[: _SHOWN_NAMES - 1], f"{len(names) - _SHOWN_NAMES + 1} more"]
    return format_list(list(names))


class WrongShape(Exception):
    def __init__(self, ranks: Sequence[int], evidence: str, cause: str = "wrong_shape") -> None:
        self.ranks, self.evidence, self.cause = tuple(ranks), evidence, cause
        if cause == "wrong_shape":
            self.evidence = f"wrong shape: {evidence}"

    def finding(self, tensor: str, advice: str = "") -> Finding:
        return Explanation(self.cause, self.evidence, advice).at(tensor, self.ranks)


def positions(tensor: Tensor) -> Tensor:
    return torch.arange(tensor.numel()).view(tensor.shape)


def output_claims(whole: Tensor, layout: Layout, seen: Sequence[Observation]) -> list[Claim]:
    wheres = [piece(positions(whole), layout, rank, len(seen)) for rank in range(len(seen))]
    if absent := [s.rank for s, w in zip(seen, wheres) if w is not None and s.output is None]:
        raise WrongShape(
            absent, f"missing: None on {format_ranks(absent)}.", cause="missing_output"
        )
    outputs = [(s.rank, s.output, w) for s, w in zip(seen, wheres) if w is not None]
    shapes = [list(output.shape) for _, output, _ in outputs if output is not None]
    if isinstance(layout, Shard) and all(len(shape) == whole.dim() for shape in shapes):
        sizes = [shape[layout.dim] for shape in shapes]  # any sizes will do, if they add up
        if sum(sizes) != whole.size(layout.dim):
            raise WrongShape(
                [s.rank for s in seen],
                f"the shards have sizes {sizes} along dimension {layout.dim}: {sum(sizes)} in all, "
                f"not {whole.size(layout.dim)}.",
            )
        pieces = positions(whole).split(sizes, layout.dim)
        outputs = [(rank, output, where) for (rank, output, _), where in zip(outputs, pieces)]
    claims = []
    for rank, output, where in outputs:
        assert output is not None
        if output.shape != where.shape:
            raise WrongShape(
                [rank], f"rank {rank}'s is {list(output.shape)}, not {list(where.shape)}."
            )
        claims.append(Claim(rank, where.flatten(), output.double().flatten()))
    if isinstance(layout, Partial):
        total = torch.stack([claim.values for claim in claims]).sum(0)
        total = total / len(claims) if layout.reduce_op == "avg" else total
        return [Claim(claim.rank, claim.where, total) for claim in claims]
    return claims


def input_claims(
    whole: Tensor, layout: Layout, index: int, seen: Sequence[Observation]
) -> list[Claim]:
    claims = []
    for member, observation in enumerate(seen):
        where = piece(positions(whole), layout, member, len(seen))
        if where is not None:
            values = _flat(observation.input_gradients[index], where.numel())
            claims.append(Claim(observation.rank, where.flatten(), values))
    return claims


def _flat(gradient: Tensor | None, size: int) -> Tensor:
    return (
        torch.zeros(size, dtype=torch.float64) if gradient is None else gradient.double().flatten()
    )


class Ownership:
    """Finds each element of the ranks' parameters in the reference, by its unique value.

    So a shard may be renamed, transposed, fused with others, uneven or flattened.
    """

    def __init__(self, reference: Reference, seen: Sequence[Observation]) -> None:
        self._names = list(reference.parameters)
        self._originals = [tensor.flatten() for tensor in reference.parameters.values()]
        self._starts = [0, *itertools.accumulate(map(len, self._originals))]
        self._seen, self._ranks = seen, len(seen)
        self.claims: dict[str, list[Claim]] = {name: [] for name in self._names}  # on gradients
        # By member and its own names: the reference's parameters of which each holds some part.
        self.owners: list[dict[str, list[str]]] = []

        untraced: dict[str, dict[int, Parameter]] = defaultdict(dict)  # by name and rank
        for observation in seen:
            self.owners.append({})
            for parameter in observation.parameters:
                if not self._trace(observation.rank, parameter):
                    untraced[parameter.name][observation.rank] = parameter
        self.findings = [self._untraced(name, by_rank) for name, by_rank in untraced.items()]
        self.findings += self._unowned(reference, tuple(s.rank for s in seen))

    @cached_property
    def places(self) -> list[dict[str, Tensor]]:
        """By member and its own names: each element's place among all the reference's, or -1."""
        return [{p.name: self.locate(p.values) for p in seen.parameters} for seen in self._seen]

    def locate(self, values: Tensor) -> Tensor:
        """Each value's place among all the reference's elements, or -1 if it is not one."""
        found = torch.full((values.numel(),), -1)
        for owner, mine, where in self._matches(values.double().flatten().contiguous()):
            found[mine] = where + self._starts[owner]
        return found

    def replicated(self, name: str, size: int) -> bool:
        claims = self.claims[name]
        return len(claims) >= self._ranks and all(claim.size == size for claim in claims)

    def owners_of(self, places: Tensor) -> list[str]:
        """The reference's parameters that these places lie in."""
        owners = torch.bucketize(places, torch.tensor(self._starts), right=True) - 1
        return [self._names[owner] for owner in owners.bincount().nonzero().flatten().tolist()]

    def names_at(self, places: Tensor) -> str:
        """Those owners, for a sentence."""
        return format_names(self.owners_of(places))

    def _matches(self, values: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """An owner's number, the indices of values that are its, and their positions in it."""
        for start in range(0, len(values) if self._starts[-1] else 0, CHUNK):
            chunk = values[start : start + CHUNK]
            places = read_places(chunk).clamp_(max=self._starts[-1] - 1)
            first, last = (bisect.bisect(self._starts, int(end)) - 1 for end in places.aminmax())
            owners = [first]
            if first != last:
                numbers = torch.bucketize(places, torch.tensor(self._starts), right=True) - 1
                owners = numbers.bincount().nonzero().flatten().tolist()
            for owner in owners:
                original = self._originals[owner]
                where = (places - self._starts[owner]).clamp_(0, len(original) - 1)
                if len(mine := (original[where] == chunk).nonzero().flatten()):
                    yield owner, mine + start, where[mine]

    def _is_divided(self, values: Tensor) -> bool:
        """Whether these are the reference's values over the number of ranks, but for rounding."""
        bits = (values[:CHUNK] * self._ranks).view(torch.int64)
        tries = [self.locate((bits + step).view(torch.float64)) for step in range(-2, 3)]
        return self._ranks > 1 and bool((torch.stack(tries) >= 0).any(0).all())

    def _trace(self, rank: int, parameter: Parameter) -> bool:
        values = parameter.values.double().flatten().contiguous()
        lost = torch.ones(len(values), dtype=torch.bool)
        found: dict[int, list[range | Tensor]] = defaultdict(list)  # by owner, indices in `values`
        for owner, mine, _ in self._matches(values):
            lost[mine] = False
            stretch = range(int(mine[0]), int(mine[-1]) + 1)
            found[owner].append(stretch if len(stretch) == len(mine) else mine)
        for owner, parts in found.items():
            self.claims[self._names[owner]].append(self._claim(rank, parameter, owner, parts))
        self.owners[-1][parameter.name] = [self._names[owner] for owner in found]
        if not lost.any():
            return True
        # Padding never learns, and is either zero or part of a parameter that was found.
        learns = _flat(parameter.gradient, len(values)).ne(0).logical_and_(lost).any()
        return not learns and (bool(found) or not values.any())

    def _claim(
        self, rank: int, parameter: Parameter, owner: int, parts: list[range | Tensor]
    ) -> Claim:
        stretch = range(int(parts[0][0]), int(parts[-1][-1]) + 1)
        mine: slice | Tensor = slice(stretch.start, stretch.stop)
        if sum(map(len, parts)) < len(stretch):
            indices = (torch.arange(p.start, p.stop) if isinstance(p, range) else p for p in parts)
            mine = torch.cat(list(indices))
        elif isinstance(parameter.kept_values, Stored):
            return _StoredClaim(rank, parameter, stretch, self._starts[owner])
        values = parameter.values.double().flatten()
        where = read_places(values[mine].contiguous()) - self._starts[owner]
        return Claim(rank, where, _flat(parameter.gradient, len(values))[mine])

    def _untraced(self, name: str, by_rank: dict[int, Parameter]) -> Finding:
        values = by_rank[min(by_rank)].values
        if values.dtype != torch.float64:
            cause = "wrong_dtype"
            advice = (
                f"It is {values.dtype}, and the reference is float64 here. Take a shard's dtype "
                "from the layer that it comes from."
            )
        elif not values.any():
            cause = "extra_parameter"
            advice = (
                "It is all zeros, yet it gets a gradient, so it would train. Leave it out (None)."
            )
        elif self._is_divided(values.flatten()):
            cause = "parameter_divided_by_ranks"
            advice = (
                f"It holds the reference's values divided by {self._ranks}. The first output may be "
                "right, but every copy then takes a full optimizer step, so training is not. Store "
                "the values as they are, and count them once."
            )
        else:
            cause = "weights_not_copied"
            advice = (
                "It looks newly initialised, or computed from the reference's values. Copy the "
                "shard's values, unchanged, from the full layer that you are given."
            )
        evidence = f"on {format_ranks(by_rank)} it holds values that are not the reference's."
        return Finding("untraced_parameter", name, tuple(by_rank), evidence, advice, cause=cause)

    def _unowned(self, reference: Reference, ranks: tuple[int, ...]) -> Iterator[Finding]:
        for name, gradient in reference.gradients.items():
            owned = torch.zeros(gradient.numel(), dtype=torch.bool)
            for claim in chunks(self.claims[name]):
                owned[claim.where] = True
            if missing := len(owned) - int(owned.count_nonzero()):
                advice = (
                    DROPS_REMAINDER
                    if owned.any()
                    else "Either it is left out, or it is not registered with the module, where an "
                    "optimizer would find it. Use an `nn.Parameter` (for several, an "
                    "`nn.ParameterList` and not a plain list)."
                )
                cause = "remainder_dropped" if owned.any() else "missing_parameter"
                lost = missing if owned.any() else "any"
                evidence = f"no rank holds {lost} of its {owned.numel()} elements."
                yield Finding("unowned_parameter", name, ranks, evidence, advice, cause=cause)
