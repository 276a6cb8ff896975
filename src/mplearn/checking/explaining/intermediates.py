"""Every number that one device computes on its way, and whether the ranks' tensors are among them.

With random parameters a number is all but unique. So it can be looked up by its value, and needs no
name, shape or layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from mplearn.checking.judging.tensor_diff import TOLERANCE, largest
from mplearn.checking.running.probes import probing, tensors_in
from mplearn.checking.running.reference import (
    Intercept,
    Reference,
    as_leaves,
    copies,
    upstream_gradient,
)

MOST_NUMBERS = 10_000_000  # sorting them takes seconds
_TIGHT = 1e-10  # of a tensor's largest value: what summing in another order can cost
_FEWEST = 3  # a tensor with fewer distinct numbers, such as a mask or a local loss, says nothing


class Match(Enum):
    RIGHT = auto()  # whole, or a shard of a tensor whose other shards are right too
    TERM = auto()  # right once it is summed over ranks
    UNSURE = auto()  # too plain to judge, or padded with numbers that one device lacks
    PIECE = auto()  # right numbers, but of a tensor of which no rank has the rest
    FOREIGN = auto()  # numbers that one device never has


class _Collector:
    def __init__(self, backward: bool) -> None:
        self.tensors: list[Tensor] = []
        self.numbers, self._backward = 0, backward

    def __call__(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            if isinstance(tensor, nn.Parameter) or not tensor.is_floating_point():
                continue
            if not self._backward:
                self.keep(tensor)
            elif tensor.requires_grad:
                tensor.register_hook(self.keep)
        return result

    def keep(self, tensor: Tensor | None) -> None:
        if tensor is not None and tensor.layout == torch.strided and self.numbers <= MOST_NUMBERS:
            if tensor.numel() > MOST_NUMBERS:
                self.numbers += tensor.numel()
                return
            self.tensors.append(_telling(tensor))
            self.numbers += len(self.tensors[-1])


def one_devices_numbers(reference: Reference, backward: bool) -> Numbers | None:
    """The results of all its operations, or their gradients. None if there are too many."""
    model, collector = reference.twin(), _Collector(backward)

    def without_bias(
        layer: Any, _args: Any, output: Any
    ) -> None:  # a row-parallel linear may add it later
        if isinstance(output, Tensor) and output.shape[-1:] == layer.bias.shape:
            torch.sub(output, layer.bias)  # the collector keeps the result

    for layer in model.modules():
        if isinstance(getattr(layer, "bias", None), Tensor) and not backward:
            layer.register_forward_hook(without_bias)
    leaves = as_leaves(reference.inputs, torch.device("cpu"))
    with reference.running():
        with (
            probing(model),
            Intercept(collector),
        ):  # the probe's views give each call's own gradient
            output = model(*copies(leaves))
        if backward and output.requires_grad:
            output.backward(upstream_gradient(output))
    return Numbers(collector.tensors) if 0 < collector.numbers <= MOST_NUMBERS else None


def _telling(tensor: Tensor) -> Tensor:
    """Its distinct numbers, in order. Zeros and infinities come from padding and masks."""
    flat = tensor.detach().to_dense().double().flatten()
    return flat[flat.isfinite() & (flat != 0)].unique()


class Numbers:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._sorted, places = torch.cat(list(tensors)).unique(return_inverse=True)
        self._tensors = places.split([len(tensor) for tensor in tensors])

    def judge(self, candidates: Sequence[Sequence[Tensor]]) -> list[Match]:
        """For each value, from its own tensor and then the sums over ranks of which it is a term."""
        spans = [[self._find(tensor) for tensor in ways] for ways in candidates]
        changes = torch.zeros(len(self._sorted) + 1, dtype=torch.long)
        for start, end in (span for ways in spans for span in ways):
            changes.index_add_(0, start, torch.ones_like(start))
            changes.index_add_(0, end, -torch.ones_like(end))
        seen = changes.cumsum(0)[:-1] > 0  # the numbers that some rank has
        complete = torch.zeros(len(self._sorted) + 1, dtype=torch.long)
        for places in self._tensors:
            if seen[places].all():
                complete[places + 1] = 1
        complete_before = complete.cumsum(0)

        def verdict(start: Tensor, end: Tensor) -> Match:
            found, whole = end > start, complete_before[end] > complete_before[start]
            if len(found) < _FEWEST:
                return Match.UNSURE
            if found.all():
                return Match.RIGHT if whole.all() else Match.PIECE
            padded = 4 * whole.sum() > len(found) and whole.equal(found)
            return Match.UNSURE if padded else Match.FOREIGN

        verdicts = []
        for (tensor, *_), (own, *sums) in zip(candidates, spans):
            alone, summed = verdict(*own), [verdict(*span) for span in sums]
            if tensor.isnan().any():
                alone = Match.FOREIGN
            elif alone != Match.RIGHT and Match.RIGHT in summed:
                alone = Match.TERM
            verdicts.append(alone)
        return verdicts

    def _find(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """For each of its numbers, the start and end of the run of one device's that equal it."""
        numbers = _telling(tensor)

        def near(numbers: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
            slack = tolerance * largest(numbers)
            start = torch.searchsorted(self._sorted, numbers - slack)
            return start, torch.searchsorted(self._sorted, numbers + slack, right=True)

        tight = near(numbers, _TIGHT)
        if (tight[1] > tight[0]).all():
            return tight
        # A detour through float32 needs more room. But with room enough, any numbers are found.
        loose, decoy = near(numbers, TOLERANCE), near(numbers * 1.001, TOLERANCE)
        telling = (loose[1] > loose[0]).all() and (decoy[1] == decoy[0]).sum() >= _FEWEST
        return loose if telling else tight
