"""Note what the first backward passes of a rank are computed from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mplearn.tracing.locations import nearest_line
from mplearn.watching.steps.history import BatchSeen
from mplearn.watching.steps.samples import checksum

_KEPT_BATCHES = 6
_KEPT_CALLS = 4


class FirstBatches:
    """Call its methods in `unobserved()`, and only while it `wants_more`."""

    def __init__(self) -> None:
        self.seen: list[BatchSeen] = []
        self.wants_more = True
        self.from_loader = False  # since the last backward pass
        self._next: BatchSeen | None = None
        self._passes = 0
        self._rng: list[Tensor] = []

    def before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._next and next(nn.Module.named_parameters(module), None) is None:
            return  # such as a dataset's transform
        data = [tensor for tensor in _tensors_in([args, kwargs]) if not tensor.requires_grad]
        if not data or (self._next and len(self._next.inputs) >= _KEPT_CALLS):
            return
        inputs = checksum(data)
        if self._next:
            self._next = self._next._replace(inputs=(*self._next.inputs, inputs))
        elif inputs is not None:
            shape = tuple(data[0].shape)
            line = self.seen[0].line if self.seen else nearest_line()
            self._next = BatchSeen(line, shape, inputs, (inputs,), None, "loader")
            if not self.from_loader:
                is_noise = self._has_drawn(data[0].numel() // 2)
                self._next = self._next._replace(origin="noise" if is_noise else "unknown")

    def before_backward(self, outputs: Any) -> None:
        if self._next:
            self.seen.append(self._next._replace(loss=checksum(_tensors_in(outputs))))
        self._passes += 1
        self._rng = [] if self.from_loader else _rng_states()
        self._next, self.from_loader, self.wants_more = None, False, self._passes < _KEPT_BATCHES

    def _has_drawn(self, count: int) -> bool:
        """Whether the rank has drawn so many random numbers that they are the batch itself."""
        if not self._rng:
            return False
        then, now = self._rng, _rng_states()
        if len(then) != len(now) or not all(map(torch.equal, then[1:], now[1:])):
            return True
        # Draw again from the old state, and see whether that soon reaches the new one.
        return not bool((_draws(then[0], min(count, 4096) + 1) == _draws(now[0], 1)).any())


def _rng_states() -> list[Tensor]:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [torch.default_generator.get_state(), *on_gpu]


def _draws(state: Tensor, count: int) -> Tensor:
    generator = torch.default_generator.clone_state().set_state(state)
    return torch.rand(count, generator=generator, dtype=torch.float32, device="cpu")


def _tensors_in(value: Any, depth: int = 3) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(part, depth - 1)
