"""Clip gradients by the norm that one device would find."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from .collectives import sum_over_ranks
from .modules import distinct, parallel_modules, redundant_copies, sharding_groups
from .shards import Group, ranks_of


@torch.no_grad()
def clip_grad_norm_(
    module: nn.Module, max_norm: float, group: Group = None, *, sharded: Iterable[Tensor] = ()
) -> Tensor:
    """Scale all gradients alike so that their joint norm is at most `max_norm`, and return that norm.

    The library's layers know which parameters are sharded, and over which group. List any shards of
    your own in `sharded`: they are taken to be sharded over `group`.
    """
    if not isinstance(module, nn.Module):
        raise ValueError("Pass the module, not its parameters: only it knows which are sharded.")
    if not max_norm > 0:
        raise ValueError(f"max_norm must be positive, not {max_norm}.")
    squares = {}
    for parameter in module.parameters():
        precision = torch.promote_types(parameter.dtype, torch.float32)
        grad = parameter.new_zeros(()) if parameter.grad is None else parameter.grad
        squares[parameter] = torch.linalg.vector_norm(grad, dtype=precision) ** 2
    norm = global_norm(module, squares, group, sharded)
    nn.utils.clip_grads_with_norm_(module.parameters(), max_norm, norm)
    return norm


def global_norm(
    module: nn.Module,
    squares: Mapping[nn.Parameter, Tensor],
    group: Group = None,
    sharded: Iterable[Tensor] | None = None,
) -> Tensor:
    """The whole model's norm, from the sum of squares of each of this rank's gradients.

    Each number must count once. So a replicated parameter counts only on the first rank that has it,
    and the total is all-reduced over every group that the model is split over.
    """
    sharded_over = sharding_groups(module)
    groups = [each for own in sharded_over.values() for each in own]
    # A rank may have none of the caller's shards, and must still join their all-reduce.
    if sharded is not None and ((sharded := list(sharded)) or not groups):
        groups.append(group)
        for parameter in sharded:
            sharded_over.get(parameter, []).append(group)
    # Last, since the stages may differ in their other groups.
    groups = distinct(groups + [m.group for m in parallel_modules(module) if m.is_pipeline])
    for a, b in itertools.combinations(map(ranks_of, groups), 2):
        if len({*a} & {*b}) > 1:
            raise ValueError(
                f"The parameters are split over a group of {len(a)} ranks and another of {len(b)}, "
                "which overlap. Pass the group that the layers were built with."
            )

    copies = redundant_copies(module, groups, sharded_over)
    terms = [torch.zeros_like(square) if p in copies else square for p, square in squares.items()]
    total = torch.stack(terms).sum() if terms else torch.zeros(())
    for each in groups:
        total = sum_over_ranks(total, each)
    return total.sqrt()
