"""Tell rounding from a mistake, by measuring what rounding does to the run on one rank.

A fixed tolerance cannot: errors grow from step to step, Adam magnifies them, and a ReLU or a router
near a tie turns one bit into a large change. A disturbance, or else its opposite, tips such a tie.

Adam can also move one weight far, if its gradient is near 0, and a disturbance may miss that weight.
So one more run starts each step from the ranks' own weights, which the step before it has accepted.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from mplearn.checking.judging.ownership import Claim
from mplearn.checking.verifying.records import RunRecords, TensorHistory

_FLOAT32 = torch.finfo(torch.float32).eps
_MARGIN = 3

Reading = Callable[[TensorHistory], Tensor]


class Rounding:
    def __init__(
        self, reference: RunRecords, epsilon: float, reruns: Callable[[float], Iterable[RunRecords]]
    ) -> None:
        self._reference, self._reruns = reference, reruns
        self._epsilon = max(epsilon, _FLOAT32)
        self.is_coarse = self._epsilon > _FLOAT32
        self.tolerance = (
            4 * self._epsilon if self.is_coarse else 1e-4
        )  # of a tensor's largest value

    def explains(self, whole: TensorHistory, read: Reading, claims: Sequence[Claim]) -> bool:
        expected = read(whole)
        errors = [float((claim.values - expected[claim.where]).norm()) for claim in claims]
        return all(error <= self._noise(whole, read) for error in errors)

    def drowns(self, wholes: Sequence[TensorHistory], read: Reading) -> bool:
        """Whether it is so large that a mistake could hide in it."""
        noise = torch.tensor([self._noise(whole, read) for whole in wholes]).norm()
        return bool(noise > 0.5 * torch.cat([read(whole) for whole in wholes]).norm())

    def _noise(self, whole: TensorHistory, read: Reading) -> float:
        gaps = [float((read(twin) - read(whole)).norm()) for twin in self._twins.get(whole, ())]
        return _MARGIN * max(filter(math.isfinite, gaps), default=0.0)

    @cached_property
    def _twins(self) -> dict[TensorHistory, list[TensorHistory]]:
        size = self._epsilon if self.is_coarse else 16 * self._epsilon
        twins: dict[TensorHistory, list[TensorHistory]] = {}
        for rerun in self._reruns(size):
            for whole, twin in zip(self._reference.histories, rerun.histories):
                if twin.start.shape == whole.start.shape:
                    twins.setdefault(whole, []).append(twin)
        return twins
