"""Each simulated GPU's default generator, apart from the CPU's.

It is a CPU generator underneath, so one seed gives the numbers that it gives on a CPU. A real GPU's
are different ones.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor

_CpuGenerator = torch.Generator
_PADDING = (
    16  # bytes that make a GPU's state longer than a CPU's, so that neither takes the other's
)
_CPU_STATE_BYTES = len(_CpuGenerator().get_state())
# Parts of the names of Python functions that draw. torch's operators have a tag for it.
_DRAWS = ("dropout", "uniform", "normal", "gumbel", "fractional", "multi_head_attention", "rrelu")


class CudaGenerator(_CpuGenerator):
    gpu: int

    def __new__(cls, gpu: int) -> Self:
        generator = super().__new__(cls)
        generator.gpu = gpu
        return generator

    def __init__(self, gpu: int) -> None:
        pass

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda", self.gpu)

    def get_state(self) -> Tensor:
        with torch._C.DisableTorchFunction():
            return torch.constant_pad_nd(super().get_state(), (0, _PADDING))

    def set_state(self, new_state: Tensor) -> Self:
        if new_state.numel() != _CPU_STATE_BYTES + _PADDING:
            raise RuntimeError(
                "RNG state is wrong size: this is not a GPU's state. It may be that of a CPU "
                "generator. Take a GPU's state from `torch.cuda.get_rng_state`."
            )
        with torch._C.DisableTorchFunction():
            super().set_state(new_state[:_CPU_STATE_BYTES])
        return self

    def clone_state(self) -> CudaGenerator:
        return CudaGenerator(self.gpu).set_state(self.get_state())

    def __reduce__(self) -> Any:
        return CudaGenerator, (self.gpu,), self.get_state()

    def __setstate__(self, state: Any) -> None:
        self.set_state(state)


class GpuRng:
    def __init__(self, seed: int) -> None:
        self._seed = seed  # of the generators that are not yet in use
        self._generators: dict[int, CudaGenerator] = {}
        self._is_lent = False

    def __getitem__(self, gpu: int) -> CudaGenerator:
        if gpu not in self._generators:
            self._generators[gpu] = CudaGenerator(gpu)
            self._generators[gpu].manual_seed(self._seed)
        return self._generators[gpu]

    def manual_seed_all(self, seed: int) -> None:
        self._seed = int(seed)
        for generator in self._generators.values():
            generator.manual_seed(self._seed)

    def save(self) -> tuple[int, dict[int, Tensor]]:
        return self._seed, {gpu: each.get_state() for gpu, each in self._generators.items()}

    def restore(self, saved: tuple[int, dict[int, Tensor]]) -> None:
        self.manual_seed_all(saved[0])
        for gpu, state in saved[1].items():
            self[gpu].set_state(state)

    @contextlib.contextmanager
    def drawing(self, gpu: int) -> Iterator[None]:
        """Every operation really runs on the CPU, so lend the GPU's state to the CPU's generator."""
        if self._is_lent:
            yield
            return
        self._is_lent = True
        try:
            with drawing_from(self[gpu]):
                yield
        finally:
            self._is_lent = False


@contextlib.contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    host = torch.default_generator
    before = host.get_state()
    host.set_state(_CpuGenerator.get_state(generator))
    try:
        yield
    finally:
        _CpuGenerator.set_state(generator, host.get_state())
        host.set_state(before)


@functools.cache
def draws(function: str) -> bool:
    """Whether the torch function of this name can draw random numbers."""
    name = function.partition(".")[0]
    packet = getattr(torch.ops.aten, name, None) if name and not name.startswith("__") else None
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    is_tagged = any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
    return is_tagged or any(part in name for part in _DRAWS)
