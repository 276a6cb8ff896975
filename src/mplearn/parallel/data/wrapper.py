"""Data parallelism, with ZeRO's three stages (Rajbhandari et al. 2020, arXiv 1910.02054)."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..communication import sum_over_ranks
from ..modules import parallel_modules
from ..shards import Group, rank_and_size
from .buckets import Bucket, in_buckets
from .reducing import Reducer
from .units import Units, layers_of


@dataclass
class _Step:
    weight: Tensor  # this rank's share of the whole batch's tokens
    microbatches: int
    started: list[Reducer]


class DataParallel(nn.Module):
    """Every rank runs `module` on its own part of the batch, and gets the whole batch's gradient.

    zero: 1 shares out the optimizer's state, 2 also the gradients, and 3 also the parameters. All
        three need a `ShardedOptimizer`.
    bucket_bytes: how much gradient to collect before it is sent, while backward goes on.
    units: for stage 3, the modules that are gathered one at a time. By default, the layers.
    fill: for a module on `meta`. It gives a list of parameters their values, a bucket at a time.
    """

    def __init__(
        self,
        module: nn.Module,
        group: Group = None,
        *,
        zero: int = 0,
        bucket_bytes: int = 25 * 2**20,
        units: Iterable[nn.Module] | None = None,
        fill: Callable[[list[nn.Parameter]], object] | None = None,
    ) -> None:
        super().__init__()
        if type(zero) is not int or not 0 <= zero <= 3:
            raise ValueError(f"zero must be 0, 1, 2 or 3, not {zero!r}.")
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not trained:
            raise ValueError("This module has no parameter that needs a gradient.")
        self.module, self.group, self.zero = module, group, zero
        self.has_optimizer = False
        self._step: _Step | None = None

        def buckets_of(parameters: Iterable[nn.Parameter], limit: float) -> Iterator[Bucket]:
            for run in in_buckets(parameters, limit):
                if fill is not None:
                    fill(run)
                bucket = Bucket(run, group, zero)
                bucket.release()
                yield bucket

        late = _used_in_several_places(module)
        by_unit: dict[nn.Module, list[Bucket]] = {}
        if zero == 3:
            for unit in layers_of(module) if units is None else _checked_units(units, module):
                if own := [p for p in unit.parameters() if p.requires_grad and p not in late]:
                    by_unit[unit] = list(buckets_of(own, math.inf))
            early = [bucket for buckets in by_unit.values() for bucket in buckets]
        else:  # backward reaches the last parameters first
            early = list(buckets_of((p for p in trained[::-1] if p not in late), bucket_bytes))
        taken = {parameter for bucket in early for parameter in bucket.parameters}
        self._rest = list(buckets_of((p for p in trained if p not in taken), math.inf))
        self._units = Units(by_unit)
        self.reducers = [Reducer(bucket) for bucket in (*early, *self._rest)]
        self._early = self.reducers[: len(early)]
        for reducer in self.reducers:
            hook = functools.partial(self._on_gradient, reducer, reducer.bucket in early)
            for parameter in reducer.bucket.parameters:
                parameter.register_post_accumulate_grad_hook(hook)
        self._frozen = {name: p for name, p in module.named_parameters() if not p.requires_grad}
        self._replicate_the_untrained(fill)
        if zero == 3:
            module.register_state_dict_pre_hook(self._refuse_released_parameters)
            module.register_load_state_dict_pre_hook(self._load_own_fragments)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._in_use() if self._step is None else contextlib.nullcontext():
            return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def synchronized(
        self, tokens: float | Tensor = 1, microbatches: int = 1, *, total: float | None = None
    ) -> Iterator[Tensor]:
        """Run one batch's forward and backward in this block. At its end the gradients are ready.

        A rank's loss is the mean over its own `tokens`, in all its `microbatches` together. So the
        whole batch's loss is the sum of the ranks' losses, each times `tokens / total`. That weight
        is what the block is given. Without `total`, the ranks first add up their counts.

        If the block raises, every gradient since the last `zero_grad` is dropped.
        """
        if self._step is not None:
            raise ValueError("This is inside a synchronized() block already.")
        if self.zero and not self.has_optimizer:
            raise ValueError(
                "Under ZeRO a parameter gets no `.grad`, so torch's optimizers would do nothing. Make "
                "a ShardedOptimizer(model, torch.optim.AdamW) first."
            )
        if type(microbatches) is not int or microbatches < 1:
            raise ValueError(f"microbatches must be a whole number from 1, not {microbatches!r}.")
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise ValueError(
                    f"{name} was frozen when it was wrapped, so nothing would sum its gradient. To "
                    "train it later, freeze it only after DataParallel(module)."
                )
        count = self.reducers[0].bucket.shard.new_zeros((), dtype=torch.float64) + tokens
        everyones = sum_over_ranks(count, self.group) if total is None else total
        step = self._step = _Step(count / (everyones + (everyones == 0)), microbatches, [])
        for reducer in self.reducers:
            reducer.begin_step()
        try:
            with self._in_use():
                yield step.weight
            for reducer in self.reducers:
                if reducer not in step.started or reducer.arrivals:
                    self._start(reducer, step)
            for reducer in self.reducers:
                reducer.finish()
        except BaseException:
            self.zero_grad()  # only some are summed. Waiting for the others could hang
            raise
        finally:
            self._step = None

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for reducer in self.reducers:
            reducer.grad = None

    @torch.no_grad()
    def whole_state_dict(self) -> dict[str, Tensor]:
        """A copy of `module`'s state on the CPU, at any stage. Every rank must call this."""
        values: dict[Tensor, Tensor] = {}
        for bucket in (reducer.bucket for reducer in self.reducers):
            if self.zero == 3:
                bucket.start_gathering()
                bucket.finish_gathering()
            values |= {p: p.detach().to("cpu", copy=True) for p in bucket.parameters}
            bucket.release()
        state = self.module.state_dict(keep_vars=True)
        for name, x in state.items():
            if isinstance(x, Tensor):  # a module's extra state can be anything
                state[name] = values[x] if x in values else x.detach().to("cpu", copy=True)
        return state

    def _on_gradient(self, reducer: Reducer, is_early: bool, parameter: nn.Parameter) -> None:
        step = self._step
        if step is None:
            raise ValueError(
                "Nothing would sum this gradient over the ranks. Run forward and backward inside "
                "`with model.synchronized():`."
            )
        if not is_early or parameter.grad is None:
            return
        if self.zero < 2 and reducer in step.started:
            raise ValueError(
                f"A gradient came after its bucket had been sent, at the end of {step.microbatches} "
                "backward passes. Pass synchronized() the number of microbatches, or a multiple of it "
                "if a split backward meets one layer several times."
            )
        reducer.arrivals[parameter] += 1
        if self.zero >= 2:
            # There is no room to keep it for the next microbatch. Its buffer is made only at the
            # last moment, when the activations and the buffer before it have gone.
            if reducer.is_complete(1):
                self._start(reducer, step)
            return
        reducer.take(parameter, step.weight)
        # Strictly in order, so that ranks agree even if one of them leaves a parameter unused.
        for waiting in self._early[len(step.started) :]:
            if not waiting.is_complete(step.microbatches):
                break
            self._start(waiting, step)

    def _start(self, reducer: Reducer, step: _Step) -> None:
        if self.zero and step.started:  # or whole gradients would pile up behind a slow network
            step.started[-1].finish()
        reducer.start(step.weight)
        step.started.append(reducer)

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        """At stage 3, parameters outside the units are whole throughout."""
        for bucket in self._rest if self.zero == 3 else ():
            bucket.start_gathering()
            bucket.finish_gathering()
        yield
        self._units.release()
        for bucket in self._rest:
            bucket.release()

    def _replicate_the_untrained(self, fill: Callable[[list[nn.Parameter]], object] | None) -> None:
        frozen = list(self._frozen.values())
        if fill is not None and frozen:
            fill(frozen)
        if rank_and_size(self.group)[1] > 1:
            for tensor in itertools.chain(frozen, self.module.buffers()):
                tensor.data = tensor.data.contiguous()
                dist.broadcast(tensor.data, group=self.group, group_src=0)

    @torch.no_grad()
    def _load_own_fragments(
        self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        """At stage 3, `load_state_dict` has only the shards to write to."""
        buckets = [reducer.bucket for reducer in self.reducers]
        sharded, given = {p for bucket in buckets for p in bucket.parameters}, {}
        for name, parameter in module.named_parameters(remove_duplicate=False):
            values = state.get(prefix + name)
            if parameter in sharded and getattr(values, "shape", None) == parameter.shape:
                # torch then copies the parameter to itself, which does nothing.
                given[parameter], state[prefix + name] = state[prefix + name], parameter
        for bucket in buckets:
            bucket.release()
            for parameter, elements, place in bucket.fragments():
                if parameter in given:
                    values = given[parameter].flatten()[elements.start : elements.stop]
                    bucket.shard[place].copy_(values)

    def _refuse_released_parameters(
        self, _module: nn.Module, _prefix: str, keep_vars: bool
    ) -> None:
        if not keep_vars:
            raise ValueError(
                "Under ZeRO-3 no rank has the whole parameters. Call whole_state_dict() on every rank."
            )


def _used_in_several_places(module: nn.Module) -> set[nn.Parameter]:
    """Tied parameters. Their gradients come in parts, so they wait for the end of the step."""
    uses = Counter(p for _, p in module.named_parameters(remove_duplicate=False))
    across_ranks = {p for part in parallel_modules(module) for p in part.tied_parameters()}
    return {parameter for parameter, count in uses.items() if count > 1} | across_ranks


def _checked_units(units: Iterable[nn.Module], module: nn.Module) -> list[nn.Module]:
    units, parts = list(units), set(module.modules())
    within = Counter(part for unit in units for part in unit.modules() if unit in parts)
    if any(within[unit] != 1 for unit in units):
        raise ValueError("units must be parts of the module, and none may lie inside another.")
    return units
