"""The meter of a rank that has simulated GPUs. It counts only the memory and work on those.

Meta tensors stand in for a GPU's if the program computes with them, and not if it only builds a
model there. A program that uses neither is counted as without GPUs. Which case holds shows only at
the end, so each place has its own ledger.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from mplearn.performance.attention import fused_attention
from mplearn.performance.memory import SavedTensor
from mplearn.performance.meter import Meter
from mplearn.performance.peak import Moment, PeakLedger
from mplearn.performance.usage import Kernel, MemoryLevel, Step, Switched, Usage
from mplearn.performance.work import work_of
from mplearn.torch_internals.observing import storages_of, tensors_in
from mplearn.torch_internals.operators import in_backward, unobserved
from mplearn.tracing.locations import innermost_own_line

Place = int | str  # a GPU's index, "host" or "meta"


class GpuMeter(Meter):
    on_forward: Callable[[], None] | None = None  # hears of each matmul that backward will follow

    def __init__(self, fused_dtypes: Iterable[str] | None) -> None:
        self.is_stepping = False  # within an optimizer's step
        self.modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._fused_dtypes = fused_dtypes
        self._ledgers: dict[Place, PeakLedger] = {}
        self._placed: list[tuple[Place | None, Step]] = []  # None is for every place
        self._uses_gpus = self._computes_on_meta = False
        super().__init__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self.classify_modules()
        for ledger in self._ledgers.values():
            ledger.close()

    def allocated(self, storage: UntypedStorage, gpu: int) -> None:
        """A storage on a GPU is new, or has a new size."""
        self._uses_gpus = True
        storage.mplearn_gpu = gpu  # type: ignore[attr-defined]
        self._ledger_of(gpu).note(storage, self.counting)

    def classify(self, tensors: Iterable[Any], part: str) -> None:
        for tensor in tensors_in(list(tensors)):
            for storage in storages_of(tensor):
                if ledger := self._ledgers.get(_place_of(storage)):
                    ledger.classify(storage, part)

    def classify_modules(self) -> None:
        with unobserved():
            for module in list(self.modules.values()):
                for name in ("_parameters", "_buffers"):
                    self._classify_weights(vars(module).get(name, {}).values())

    def classify_optimizer(self, optimizer: Optimizer) -> None:
        with unobserved():
            for group in optimizer.param_groups:
                self._classify_weights(group["params"])
            for state in optimizer.state.values():
                self.classify(state.values() if isinstance(state, dict) else (), "optimizer state")

    @property
    def gpu_bytes(self) -> int:
        self._settle()
        return sum(each.level.live for place, each in self._ledgers.items() if type(place) is int)

    def restart(self) -> None:
        for ledger in self._ledgers.values():
            ledger.restart()
        switches = [pair for pair in self._placed if isinstance(pair[1], Switched)]
        levels = [(place, ledger.level) for place, ledger in self._ledgers.items()]
        self._placed[:] = [*levels, *switches[-1:]]
        self._opening = len(levels)

    def usage(self) -> Usage:
        self._settle()
        places: set[Place] = {place for place in self._ledgers if isinstance(place, int)}
        places = places | {"meta"} if self._computes_on_meta else places or {*self._ledgers}
        peaks = [self._ledgers[place].peak() for place in places if place in self._ledgers]
        fullest = max(peaks, key=lambda peak: peak.total, default=None)
        return replace(Usage._of(tuple(self._steps_in(places))), peak=fullest)

    def ran(self, operator: str, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
        with torch._C.DisableTorchFunction():
            inputs, outputs = tensors_in(args), tensors_in(out)
            places = {self._note(storage) for x in outputs for storage in storages_of(x)}
            namespace, _, name = operator.partition("::")
            flops, moved = (0, 0) if "c10d" in namespace else work_of(name, args, kwargs, out)
            self.classify((x for x in inputs if type(x) is nn.Parameter), "parameters")
            if not (flops or moved):
                return
            if is_forward := torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
                self.classify(outputs, "activations")
            places.update(_place_of(storage) for x in inputs[:2] for storage in storages_of(x))
        self._count_on(min(places, key=_importance, default="host"), name, flops, moved)
        if self.on_forward and is_forward and flops:
            self.on_forward()

    def viewed(self, parameter: nn.Parameter) -> None:
        self.classify([parameter], "parameters")

    def resized(self, storage: UntypedStorage) -> None:
        self._note(storage)

    def attention(self, query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        place = _place_of(query.untyped_storage())
        dtype = str(query.dtype).removeprefix("torch.")
        return fused_attention(
            lambda *work: self._count_on(place, *work),
            lambda: not self.is_without_values,
            self._fused_dtypes is None or dtype in self._fused_dtypes,
            query,
            *args,
            **kwargs,
        )

    def log(self, step: Step) -> None:
        self._settle()
        self._placed.append((None, step))

    def _save(self, tensor: Tensor) -> SavedTensor:
        storages = storages_of(tensor)
        return self._ledger_of(_place_of(storages[0]) if storages else "host").save(tensor)

    def _note(self, storage: UntypedStorage) -> Place:
        place = _place_of(storage)
        if place == "meta" or not self._uses_gpus:
            self._ledger_of(place).note(storage, self.counting)
        return place

    def _count_on(self, place: Place, name: str, flops: int, moved_bytes: int) -> None:
        self._computes_on_meta |= place == "meta" and (flops > 0 or in_backward())
        if self.counting and not (place == "host" and self._uses_gpus):
            self._settle()
            phase = "backward" if in_backward() else "forward"
            self._placed.append((place, Kernel(name, phase, flops, moved_bytes)))

    def _classify_weights(self, weights: Iterable[Tensor | None]) -> None:
        leaves = [weight for weight in weights if weight is not None and weight.is_leaf]
        self.classify(leaves, "parameters")
        self.classify((weight.grad for weight in leaves), "gradients")

    def _ledger_of(self, place: Place) -> PeakLedger:
        if place not in self._ledgers:
            placed, now = self._placed, weakref.WeakMethod(self._now)
            self._ledgers[place] = PeakLedger(
                lambda level: placed.append((place, level)),
                lambda: now()(),  # type: ignore[misc]
            )
        return self._ledgers[place]

    def _now(self) -> Moment:
        phase = "the backward pass" if in_backward() else ""
        return "the optimizer's step" if self.is_stepping else phase, innermost_own_line()

    def _settle(self) -> None:
        for ledger in self._ledgers.values():
            ledger.settle()

    def _steps_in(self, places: set[Place]) -> Iterator[Step]:
        """With one level of memory for those places together."""
        opening = self._placed[: self._opening]
        levels: dict[Any, Any] = {place: level for place, level in opening if place in places}

        def total() -> MemoryLevel:
            return MemoryLevel(*map(sum, zip((0, 0), *levels.values())))

        yield total()
        for place, step in self._placed[self._opening :]:
            if place in places and isinstance(step, MemoryLevel):
                levels[place] = step
                yield step if len(levels) == 1 else total()
            elif place is None or place in places:
                yield step


def _place_of(storage: UntypedStorage) -> Place:
    place = getattr(storage, "mplearn_gpu", None)
    return place if place is not None else "meta" if storage.device.type == "meta" else "host"


def _importance(place: Place) -> int:
    """A kernel that touches a GPU's memory runs on that GPU."""
    return {"meta": 1, "host": 2}.get(place, 0)  # type: ignore[arg-type]
