"""Lesson 03's exercises: the six collectives with gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Partial, Replicate, Shard

from mplearn.checking import Budget, Case, Indexed
from mplearn.checking.comparing import Experiment, Setting
from mplearn.checking.layouts import Layout
from mplearn.checking.report import Finding, InterfaceError
from mplearn.course.advice import Advice, Adviser
from mplearn.course.exercise import GROUPS, Exercise, a_tensor, random_tensor
from mplearn.course.exercises import off_limits
from mplearn.course.exercises.costs import ring_all_reduce_bytes
from mplearn.parallel import take_shard

_SHAPE = (12, 24, 36)  # every dimension divides by 2, 3 and 4
_DIMS = (0, 1, -1, 1)  # one for each of GROUPS
# Both kinds are needed: `.contiguous()` protects a tensor from overwriting only if it was not so.
_CONTIGUOUS = (True, False, True, False)


def _equal_pieces(size: int, rank: int, ranks: int) -> Tensor:
    return torch.arange(size).tensor_split(ranks)[rank]


def _in_another_order(tensor: Tensor) -> Tensor:
    """The same values, lying in memory as a transposed tensor's do."""
    return tensor.mT.contiguous().mT


class _Around(nn.Module):
    """The answer, and after it either nothing or this rank's columns of a linear layer."""

    def __init__(
        self,
        apply: Callable[[Tensor], Any],
        full: nn.Module,
        group: dist.ProcessGroup,
        contiguous: bool,
        split_along: int | None,  # for a sharded result
    ) -> None:
        super().__init__()
        self.collective, self.contiguous = apply, contiguous
        self.lent: list[tuple[Tensor, Tensor]] = []  # the gradient given to backward, and a copy
        self.shape = list(_SHAPE)
        if split_along is not None:
            self.shape[split_along] //= dist.get_world_size(group)
        self.weight = None
        if isinstance(full, nn.Linear):
            self.weight = nn.Parameter(take_shard(full.weight.detach(), 0, group))

    def forward(self, x: Tensor) -> Tensor:
        y = a_tensor(self.collective(x if self.contiguous else _in_another_order(x)), "forward")
        if list(y.shape) != self.shape:
            raise InterfaceError(
                f"Here x is {list(x.shape)}, so forward must return {self.shape}, but it returned "
                f"{list(y.shape)}. Check what is cut or joined, and along which dimension.",
                cause="wrong_shape",
            )
        if y.requires_grad:
            y.register_hook(self._lend)
        return y if self.weight is None else F.linear(y, self.weight)

    def _lend(self, gradient: Tensor) -> Tensor:
        lent = gradient.clone(memory_format=torch.contiguous_format)
        lent = lent if self.contiguous else _in_another_order(lent)
        self.lent.append((lent, gradient))
        return lent


def _check_lent_gradient(around: Any) -> None:
    if not all(lent.allclose(copy, 0, 0, equal_nan=True) for lent, copy in around.lent):
        raise InterfaceError(
            "backward overwrote the gradient that it was given. Autograd may hand that same "
            "tensor to another branch, such as a residual connection. Collectives work in "
            "place, so give them a copy: `.contiguous()` does not always make one.",
            cause="gradient_overwritten",
        )


@dataclass(frozen=True)
class _Contract:
    takes: str  # "replicated", "sharded" or "partial"
    gives: str
    work_differs: bool  # whether the ranks go on to do different things with the result
    forward_cost: float  # in ring all-reduces of the whole tensor
    backward_cost: float

    def __call__(self, answer: Any, setting: Setting) -> Iterator[Case]:
        x = random_tensor(*_SHAPE, setting=setting)
        for members, dim, contiguous in zip(GROUPS, _DIMS, _CONTIGUOUS):
            all_reduce = ring_all_reduce_bytes(x.numel(), len(members))
            budget = Budget(
                forward_bytes=self.forward_cost * all_reduce,
                backward_bytes=self.backward_cost * all_reduce,
            )
            details = [f"dim={dim}"] if self._has_dim() else []
            details += [] if contiguous else ["non-contiguous"]
            detail = f" ({', '.join(details)})" if details else ""
            case = self._experiment(answer, x, dim, contiguous).run(
                members, setting, budget, detail
            )
            yield replace(case, costs=case.costs[:2])

    def _has_dim(self) -> bool:
        return "sharded" in (self.takes, self.gives)

    def _experiment(self, answer: Any, x: Tensor, dim: int, contiguous: bool) -> Experiment:
        layouts: dict[str, Layout] = {
            "replicated": Replicate(),
            "sharded": Indexed(dim, _equal_pieces),
            "partial": Partial(),
        }
        arguments = (dim,) if self._has_dim() else ()
        split_along = dim if self.gives == "sharded" else None
        apply = getattr(answer, "apply", answer)

        def shard(full: nn.Module, group: dist.ProcessGroup) -> nn.Module:
            return _Around(
                lambda x: apply(x, *arguments, group), full, group, contiguous, split_along
            )

        reference = nn.Linear(_SHAPE[-1], 7, bias=False) if self.work_differs else nn.Identity()
        output = Shard(-1) if self.work_differs else layouts[self.gives]
        return Experiment(
            reference,
            shard,
            x,
            layouts[self.takes],
            output,
            after_backward=_check_lent_gradient,
            off_limits=off_limits.COLLECTIVES,
        )


def _if_input_gradient(kind: str, text: str, cause: str | None = None) -> Adviser:
    def adviser(case: Case, lead: Finding) -> Iterator[Advice]:
        if (lead.tensor, lead.kind) == ("input gradient", kind):
            yield Advice(text, cause)

    return adviser


_RETURNS = "backward returns one value for each argument of forward: None for all but x."
_ONLY_A_PIECE = _if_input_gradient(
    "partial_gradient",
    "Only the gradient of this rank's piece arrives here, but x needs all of the gradient. The other "
    "ranks have the other pieces: join them. Padding with zeros and summing would send too much.",
    cause="gradient_not_gathered",
)
_ONLY_A_TERM = _if_input_gradient(
    "wrong_gradient",
    "Here each rank uses the gathered tensor in its own way, so the gradient that arrives is one "
    "term of a sum. Does every rank's term reach the owner of each piece?",
)
_ALREADY_WHOLE = _if_input_gradient(
    "scaled_gradient",
    "Every rank goes on to the same loss, so the gradient that arrives is already whole. backward "
    "should neither add it up over the ranks nor scale it.",
)

EXERCISES = [
    Exercise(
        "copy_to_group",
        "CopyToGroup",
        _Contract("replicated", "replicated", True, forward_cost=0, backward_cost=1),
    ).with_hints(
        "Every rank already has x, so forward has nothing to move. But each rank then uses x in "
        "its own way. What does that make the gradient that arrives: whole, a piece, or a term?",
        f"backward needs the group, so forward must leave it on `ctx`. {_RETURNS}",
        "Forward: remember the group, return x. Backward: make a contiguous copy of the "
        "gradient, sum it over the group, and return that.",
    ),
    Exercise(
        "reduce_from_group",
        "ReduceFromGroup",
        _Contract("partial", "replicated", False, forward_cost=1, backward_cost=0),
        [_ALREADY_WHOLE],
    ).with_hints(
        "After the sum, all ranks compute one and the same loss. Is any part of the sum's "
        "gradient missing on any rank?",
        f"all_reduce works in place, and the caller may still need x. {_RETURNS}",
        "Forward: sum a copy of x over the group. Backward: each term enters the sum with a "
        "factor of 1, so no communication is needed.",
    ),
    Exercise(
        "split_to_group",
        "SplitToGroup",
        _Contract("replicated", "sharded", False, forward_cost=0, backward_cost=0.5),
        [_ONLY_A_PIECE],
    ).with_hints(
        "x is replicated, so every rank must end up with its whole gradient. Which part of it "
        "reaches this rank, and who has the rest?",
        "Padding with zeros and summing is right, but sends twice the budget. Which collective "
        "joins pieces without adding? Its buffers must be contiguous.",
        "Forward: cut x along dim and return a copy of piece `dist.get_rank(group)`. Backward: "
        "gather every rank's gradient into a list, and join the list along dim.",
    ),
    Exercise(
        "gather_from_group",
        "GatherFromGroup",
        _Contract("sharded", "replicated", False, forward_cost=0.5, backward_cost=0),
        [_ALREADY_WHOLE],
    ).with_hints(
        "This is SplitToGroup with its two directions exchanged.",
        "All ranks go on to the same loss, so each gets the same whole gradient. Which part of "
        "that belongs to the piece that this rank put in?",
        "Forward: gather the pieces into a list and join it along dim. Backward: cut the "
        "gradient along dim, and return the piece at this rank's place in the group.",
    ),
    Exercise(
        "all_gather",
        "AllGather",
        _Contract("sharded", "replicated", True, forward_cost=0.5, backward_cost=0.5),
        [_ONLY_A_TERM],
    ).with_hints(
        "Forward is GatherFromGroup's. But now each rank does something different with the "
        "result. Is the gradient that arrives still the whole one?",
        "Each rank holds one term of every piece's gradient, and needs only its own piece, "
        "summed. Summing everything and then cutting sends twice the budget.",
        "Backward: cut the gradient along dim into a list with one piece for each rank, and use "
        "the collective that sums piece i onto rank i, into a new contiguous buffer.",
    ),
    Exercise(
        "reduce_scatter",
        "ReduceScatter",
        _Contract("partial", "sharded", False, forward_cost=0.5, backward_cost=0.5),
        [_ONLY_A_PIECE],
    ).with_hints(
        "This is AllGather with its two directions exchanged.",
        "This rank's term went into every rank's piece of the sum. Whose gradients does it "
        "need, and do they have to be added, or only joined?",
        "Forward: cut x along dim, and sum piece i onto rank i. Backward: gather the ranks' "
        "gradients and join them along dim.",
    ),
]
