"""An optimizer for which each rank updates only its own part of the parameters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..clipping import global_norm
from ..communication import sum_over_ranks
from .buckets import Bucket
from .reducing import Reducer
from .wrapper import DataParallel

_NOT_ELEMENTWISE = ("LBFGS", "Adafactor", "Muon", "SparseAdam")


class Fragment(NamedTuple):
    """The part of one parameter that this rank updates."""

    parameter: nn.Parameter
    elements: range  # of the flattened parameter
    master: Tensor  # their values, in float32 at the least
    place: slice  # in the bucket's shard


class ShardedOptimizer:
    """Runs one of torch's optimizers, `inner`, on this rank's fragments, and shares the result.

    16-bit parameters get float32 master copies: a small update would be lost in rounding otherwise.
    `groups` gives some of the model's parameters options of their own, as torch's do.
    """

    def __init__(
        self,
        model: DataParallel,
        kind: type[torch.optim.Optimizer],
        groups: Iterable[Mapping[str, Any]] = (),
        **options: Any,
    ) -> None:
        if not isinstance(model, DataParallel) or not callable(kind):
            raise ValueError(
                "Pass a DataParallel and an optimizer's class, such as torch.optim.AdamW."
            )
        if getattr(kind, "__name__", "") in _NOT_ELEMENTWISE:
            raise ValueError(
                f"{kind.__name__} looks at whole matrices, and a rank has only fragments of them. Use "
                "an optimizer that treats each element on its own, such as AdamW or SGD."
            )
        self.model, model.has_optimizer = model, True
        self._sharing: Bucket | None = None
        self._fragments: dict[Reducer, list[Fragment]] = {}
        for reducer in model.reducers:
            shard = reducer.bucket.shard
            # With 32 bits or more, this is the shard itself.
            master = shard.to(torch.promote_types(shard.dtype, torch.float32))
            self._fragments[reducer] = [
                Fragment(parameter, elements, master[place], place)
                for parameter, elements, place in reducer.bucket.fragments()
            ]
        masters = {fragment.parameter: fragment.master for fragment in self.fragments()}
        special = [
            {**group, "params": [masters.pop(p) for p in group["params"] if p in masters]}
            for group in _checked_groups(groups, model)
        ]
        self._versions = {parameter: parameter._version for parameter in model.parameters()}
        self.inner = kind([{"params": list(masters.values())}, *special], **options)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.inner.param_groups

    def fragments(self) -> list[Fragment]:
        return [fragment for fragments in self._fragments.values() for fragment in fragments]

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.model.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """This rank's masters and their state. Each rank has its own, for this one layout."""
        masters = [fragment.master for fragment in self.fragments()]
        return {
            "format": 1,
            "places": self._places(),
            "masters": masters,
            **self.inner.state_dict(),
        }

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Also restores the trained parameters. Every rank must call this."""
        if state.get("format") != 1 or state["places"] != self._places():
            raise ValueError(
                "This is not the state of this rank's fragments. Load what the same rank saved, with "
                "the same model, ranks, stage and bucket_bytes."
            )
        self.inner.load_state_dict({key: state[key] for key in ("state", "param_groups")})
        for fragment, values in zip(self.fragments(), state["masters"]):
            fragment.master.copy_(values)
        self.share_masters()

    @torch.no_grad()
    def step(self) -> None:
        """A bucket at a time, so that one's new values travel while the next is being updated."""
        if not all(reducer.bucket.holds_its_parameters() for reducer in self._fragments):
            raise ValueError(
                "The parameters have left DataParallel's buffers, so an update would not reach them. "
                "Move, convert or copy the module before you wrap it, and do not call "
                "flatten_parameters()."
            )
        for reducer, fragments in self._fragments.items():
            if reducer.grad is None:
                continue
            for fragment in fragments:
                self._follow_changes(fragment, reducer.bucket)
                if fragment.parameter.requires_grad:
                    fragment.master.grad = reducer.grad[fragment.place].to(fragment.master.dtype)
            self.inner.step()  # which skips all that have no gradient
            for fragment in fragments:
                fragment.master.grad = None
            self._start_sharing(reducer)
        self._finish_sharing()

    @torch.no_grad()
    def share_masters(self) -> None:
        """Bring the model up to date, after the masters have been changed, as by loading them."""
        for reducer in self._fragments:
            self._start_sharing(reducer)
        self._finish_sharing()

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip by the whole model's norm and return it, also under tensor and pipeline parallelism."""
        if not max_norm > 0:
            raise ValueError(f"max_norm must be positive, not {max_norm}.")
        parameters = [p for reducer in self._fragments for p in reducer.bucket.parameters]
        shard = self.model.reducers[0].bucket.shard
        squares = shard.new_zeros(
            len(parameters), dtype=torch.promote_types(shard.dtype, torch.float32)
        )
        square_of = dict(zip(parameters, squares))
        for reducer, fragments in self._fragments.items():
            for fragment in fragments:
                if reducer.grad is not None:
                    grad = reducer.grad[fragment.place].to(squares.dtype)
                    square_of[fragment.parameter].add_(grad.square().sum())
        if self.model.zero:  # each rank has only fragments of the gradients
            squares.copy_(sum_over_ranks(squares, self.model.group))
        norm = global_norm(self.model.module, square_of)
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # as torch's own
        for reducer in self._fragments:
            if reducer.grad is not None:
                reducer.grad.mul_(factor)
        return norm

    def _places(self) -> list[list[int]]:
        numbers = {parameter: number for number, parameter in enumerate(self.model.parameters())}
        return [[numbers[f.parameter], f.elements.start, f.elements.stop] for f in self.fragments()]

    def _follow_changes(self, fragment: Fragment, bucket: Bucket) -> None:
        """A master would undo what others have done to its parameter, such as `load_state_dict`."""
        parameter, _, master, place = fragment
        if master.dtype != parameter.dtype and parameter._version != self._versions[parameter]:
            self._versions[parameter], values = parameter._version, bucket.shard[place]
            master.copy_(master.where(master.to(values.dtype) == values, values))

    def _start_sharing(self, reducer: Reducer) -> None:
        bucket = reducer.bucket
        for fragment in self._fragments[reducer]:
            if fragment.master.dtype != bucket.shard.dtype:
                bucket.shard[fragment.place] = fragment.master
        if bucket.zero == 3:
            bucket.release()  # whatever was gathered is stale now
        else:
            self._finish_sharing()  # one at a time, since each needs a copy of its shard
            bucket.start_gathering()
            self._sharing = bucket

    def _finish_sharing(self) -> None:
        if self._sharing is not None:
            self._sharing.finish_gathering()
            self._sharing = None


def _checked_groups(groups: Iterable[Any], model: DataParallel) -> list[dict[str, Any]]:
    checked, unclaimed = [], set(model.parameters())
    for group in groups:
        if not isinstance(group, Mapping) or "params" not in group:
            raise ValueError(
                'Each of groups must be a dict with "params". Leave groups out to train them all alike.'
            )
        named = group["params"]
        parameters = [named] if isinstance(named, Tensor) else list(named)
        if not unclaimed.issuperset(parameters):
            raise ValueError("groups may name only this model's parameters, and each in one group.")
        unclaimed.difference_update(parameters)
        checked.append({**group, "params": parameters})
    return checked
