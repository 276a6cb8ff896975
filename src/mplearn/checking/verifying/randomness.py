"""Notice that a forward pass draws random numbers, from whichever generator."""

from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mplearn.torch_internals.operators import unobserved
from mplearn.tracing.watches import Witness


def rng_states(rank: Witness, *generators: torch.Generator) -> list[Tensor]:
    devices = getattr(rank, "devices", None)
    with unobserved():
        on_gpus: list[Tensor] = []
        if devices:  # a GPU's generator is made when it is first asked for
            on_gpus = [devices.rng[devices.current].get_state(), *devices.rng.save()[1].values()]
        return [torch.get_rng_state(), *on_gpus, *(each.get_state() for each in generators)]


def are_equal(states: list[Any], others: list[Any]) -> bool:
    return len(states) == len(others) and all(map(numpy.array_equal, states, others))


class DrawProbe(TorchFunctionMode):
    """Looks at every torch call, since TP's dropout puts the RNG state back after it. It is slow."""

    def __init__(self, rank: Witness) -> None:
        super().__init__()
        self._rank, self.draws = rank, 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        generators = [each for each in kwargs.values() if isinstance(each, torch.Generator)]
        before = rng_states(self._rank, *generators)
        result = function(*args, **kwargs)
        self.draws += not are_equal(before, rng_states(self._rank, *generators))
        return result
