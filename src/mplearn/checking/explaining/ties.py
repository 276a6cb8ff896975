"""A parameter that the reference uses in several places has become one copy for each stage."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mplearn.checking.judging.evidence import Evidence, graph_nodes
from mplearn.checking.report import Finding
from mplearn.checking.running.reference import Reference, copies, upstream_gradient
from mplearn.wording import format_list, format_ranks


def tie_across_ranks(evidence: Evidence, lead: Finding) -> Finding | None:
    """Data parallelism leaves partial gradients too. Here each rank's is that of whole uses."""
    name, reference = lead.tensor.removesuffix(".grad"), evidence.reference
    if name not in reference.gradients or lead.kind not in ("partial_gradient", "wrong_gradient"):
        return None
    comparison = evidence.comparisons[lead.tensor]
    claims = comparison.claims
    if not len(claims) == len({claim.rank for claim in claims}) > 1:
        return None
    uses = _gradient_of_each_use(reference, name)  # [uses, elements]
    if len(uses) < 2:
        return None
    covered = torch.zeros(len(uses))
    for claim in claims:
        terms = uses[:, claim.where]
        taken = (claim.values.nan_to_num() @ terms.pinverse()).round().clamp(0, 1)
        if taken.all() or not comparison.close(claim.values, taken @ terms):
            return None
        covered += taken
    if not covered.all():
        return None
    parameter = reference.module.get_parameter(name)
    named = reference.module.named_parameters(remove_duplicate=False)
    aliases = [f"`{alias}`" for alias, other in named if other is parameter]
    tie = f"{format_list(aliases)} are tied" if aliases[1:] else f"`{name}` is shared"
    holders = format_ranks(claim.rank for claim in claims)
    return replace(
        lead,
        kind="partial_gradient",
        evidence=f"partial sum: the weight is tied across {holders}, whose gradients add up to it.",
        advice=f"{tie}: the reference uses one parameter in {len(uses)} places. Each rank's copy gets "
        "the gradient of its own use only, so the copies would differ after one step. After "
        "the last backward, all-reduce this gradient over the ranks that hold a copy.",
        cause="tied_gradient_not_summed",
    )


def _gradient_of_each_use(reference: Reference, name: str) -> Tensor:
    model, uses = reference.twin(), []
    parameter = model.get_parameter(name)

    def keep(slot: int, gradients: Any, _arriving: Any) -> None:
        if gradients[slot] is not None:
            uses.append(gradients[slot].to_dense().flatten().clone())

    with reference.running():
        output = model(*copies(reference.inputs))
        for node in graph_nodes(output.grad_fn):
            for slot, (after, _) in enumerate(node.next_functions):
                if getattr(after, "variable", None) is parameter:
                    node.register_hook(partial(keep, slot))
        if output.requires_grad:
            output.backward(upstream_gradient(output))
    return torch.stack(uses) if uses else torch.empty(0)
