"""A parameter that stages on several ranks use, such as GPT-2's embedding and head.

Each rank has a copy. The true gradient is the sum of theirs, and with it the copies stay equal.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..shards import Group


class Tie(NamedTuple):
    """The holders talk by send and receive: a group of their own would take every rank to create."""

    parameter: nn.Parameter
    holders: Sequence[int]  # ranks in the group. The first has the original
    group: Group

    @property
    def is_copy(self) -> bool:
        return dist.get_rank(self.group) != self.holders[0]

    def spread(self, tensor: Tensor) -> Tensor:
        """The first holder's tensor, on all of them."""
        tensor = tensor.contiguous()
        if self.is_copy:
            dist.recv(tensor, group=self.group, group_src=self.holders[0])
        else:
            for holder in self.holders[1:]:
                dist.send(tensor, group=self.group, group_dst=holder)
        return tensor

    def sum(self, term: Tensor) -> Tensor:
        """One rank adds up, so that all get the very same bits."""
        term = term.contiguous()
        if self.is_copy:
            dist.send(term, group=self.group, group_dst=self.holders[0])
        else:
            other = torch.empty_like(term)
            for holder in self.holders[1:]:
                dist.recv(other, group=self.group, group_src=holder)
                term += other
        return self.spread(term)


@contextlib.contextmanager
def summing_gradients(ties: Sequence[Tie]) -> Iterator[None]:
    """Sum the gradient that arises within. What was there before has been summed already."""
    ties = [tie for tie in ties if tie.parameter.requires_grad]
    earlier = [tie.parameter.grad for tie in ties]
    for tie in ties:
        tie.parameter.grad = None
    try:
        yield
        for tie in ties:
            grad = tie.parameter.grad
            term = torch.zeros_like(tie.parameter) if grad is None else grad.to_dense()
            tie.parameter.grad = tie.sum(term)
    finally:
        for tie, before in zip(ties, earlier):
            if before is not None:
                grad = tie.parameter.grad
                tie.parameter.grad = before if grad is None else before.add_(grad)


def find_holders(declared: Sequence[Mapping[str, str]]) -> dict[str, list[int]]:
    """The ranks that share each name. `declared[r]` describes rank r's tied parameters."""
    holders = {}
    for name in sorted({name for names in declared for name in names}):  # one order on all ranks
        forms = {rank: names[name] for rank, names in enumerate(declared) if name in names}
        if len(set(forms.values())) > 1:
            found = ", ".join(f"{form} on rank {rank}" for rank, form in forms.items())
            raise ValueError(
                f"The copies of the tied parameter {name!r} must be alike, but are {found}."
            )
        if len(forms) > 1:
            holders[name] = list(forms)
    return holders


def shared_parameters(stages: Sequence[nn.Module]) -> dict[str, nn.Parameter]:
    """The parameters that more than one stage has, each named after its first use."""
    names: dict[nn.Parameter, str] = {}
    shared = {}
    for number, stage in enumerate(stages):
        for name, parameter in stage.named_parameters(prefix=str(number)):
            if names.setdefault(parameter, name) != name:
                shared[names[parameter]] = parameter
    return shared
