"""A sequence was split, and something then treated each shard as a whole sequence."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mplearn.checking.explaining.sequence_shards import Cut, declared_cut, possible_cuts, token_map
from mplearn.checking.judging.error_patterns import UNEXPLAINED
from mplearn.checking.judging.evidence import Evidence
from mplearn.checking.report import Explanation, Finding
from mplearn.checking.token_map import TokenMap

_MOST_TABLES = 6  # of parameters, and of buffers; each costs a forward pass of the reference
_AT_THE_SEAMS = (
    "Only tokens next to a shard boundary are wrong. So something there needs a neighbouring "
    "token that is on another rank. A common case is labels that are shifted after sharding. "
    "Shift first, then shard."
)


def positions_after_split(evidence: Evidence, lead: Finding) -> Finding | None:
    for cut in possible_cuts(evidence):
        from_zero = cut.by_token([torch.arange(len(tokens)) for tokens in cut.pieces])
        in_rank_order = torch.cat(cut.pieces).argsort()
        for numbering, how in (from_zero, "from 0"), (in_rank_order, "on from the previous rank"):
            if numbering.equal(torch.arange(cut.size)):
                continue
            if any(map(evidence.reproduces, _renumbered(evidence, cut, numbering))):
                advice = (
                    "One device gives your output if its positions are numbered like that. Number "
                    "the whole sequence, then shard the positions in the same way as the tokens."
                )
                said = f"positions are numbered after sharding: each rank counts {how}."
                cause = (
                    "positions_restart" if numbering is from_zero else "assumes_contiguous_shards"
                )
                found = Explanation(cause, said, advice).instead_of(lead)
                return replace(found, tokens=token_map(evidence, "output", cut))
    return None


def _renumbered(evidence: Evidence, cut: Cut, numbering: Tensor) -> Iterator[Tensor | None]:
    """The reference's output with each of the things that may hold positions renumbered."""
    reference = evidence.reference
    lines: dict[tuple[str, int], None] = {}  # that call `arange`: one may be for the causal mask

    def renumber(chosen: object, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if function is not torch.arange or len(result) < len(numbering):
            return result
        caller = sys._getframe(3)  # beyond `Intercept` and `rerun`'s own handler
        lines[line := (caller.f_code.co_filename, caller.f_lineno)] = None
        return _reordered(result, numbering) if line == chosen else result

    reference.rerun(handle=partial(renumber, None))
    for line in list(lines)[:_MOST_TABLES]:
        yield reference.rerun(handle=partial(renumber, line))

    def tables(named: Any) -> dict[str, Tensor]:
        found = {name: _reordered(table.detach(), numbering) for name, table in named}
        return {name: table for name, table in found.items() if table is not None}

    buffers = tables(reference.module.named_buffers())
    rotary = {name: b for name, b in buffers.items() if b.dim() > 1 and b.size(-1) != b.size(-2)}
    if len(rotary) > 1:  # cosines and sines, perhaps in every layer
        yield reference.rerun(rotary)
    # If a table's rows are sharded, a mixed-up lookup gives the same output and is more likely.
    by_rows = {name for name, split in evidence.splits.items() if split.dim == 0}
    parameters = [(name, p) for name, p in reference.parameters.items() if name not in by_rows]
    for found in (buffers, tables(parameters[:_MOST_TABLES])):
        for name in list(found)[:_MOST_TABLES]:
            yield reference.rerun({name: found[name]})
    for index, x in enumerate(reference.inputs):
        dim = cut.dim_in(x) if isinstance(x, Tensor) else None
        if dim is not None and (x.movedim(dim, -1) == torch.arange(cut.size)).all():
            inputs = list(reference.inputs)
            inputs[index] = x.index_select(dim, numbering)
            yield reference.rerun(inputs=inputs)


def _reordered(table: Tensor, numbering: Tensor) -> Tensor | None:
    dim = next((dim for dim, size in enumerate(table.shape) if size > 1), None)
    if dim is None or table.size(dim) < len(numbering):
        return None
    rest = torch.arange(len(numbering), table.size(dim))
    return table.index_select(dim, torch.cat([numbering, rest]))


def each_piece_alone(evidence: Evidence, lead: Finding) -> Finding | None:
    reference = evidence.reference
    for cut in possible_cuts(evidence):
        runs = [reference.rerun(inputs=cut.inputs_of(reference.inputs, p)) for p in cut.pieces]
        outputs = [output for output in runs if output is not None]
        if len(outputs) < len(runs) or not _are_the_ranks(evidence, cut, outputs):
            continue
        tokens = token_map(evidence, "output", cut)
        shown = tokens or _first_map(evidence, cut)
        advice = "The reference, run on each rank's shard alone, gives your output. "
        if shown and shown.only_at_seams():
            advice += _AT_THE_SEAMS
        else:
            advice += (
                f"That is exact only for layers that treat each position along dimension {cut.dim} "
                "on its own. A layer that mixes positions, such as attention or a mean over them, "
                "also needs the other ranks' shards (lessons 10 and 11)."
            )
            if tokens and tokens.first_piece_is_right():
                advice += (
                    " The first shard is right, because no token attends to later ones. So a test "
                    "of the first tokens would pass."
                )
        said = "the model runs on each shard alone, and never sees the others."
        found = Explanation("sequence_shards_run_alone", said, advice).instead_of(lead)
        return replace(found, tokens=tokens)
    return None


def _are_the_ranks(evidence: Evidence, cut: Cut, outputs: list[Tensor]) -> bool:
    comparison = evidence.comparisons["output"]
    if comparison.expected.dim() == 0:
        losses, sizes = torch.stack(outputs), torch.tensor([*map(len, cut.pieces)]).double()
        weighted = [losses @ counts / counts.sum() for counts in (sizes, sizes - 1)]
        own = len(comparison.claims) == len(outputs) and comparison.close(
            torch.cat([claim.values for claim in comparison.claims]), losses
        )
        if _independent(comparison.flat, losses, sizes):
            return False
        return own or any(map(evidence.reproduces, [losses.sum(), losses.mean(), *weighted]))
    dim, whole = cut.dim_in(comparison.expected), torch.empty_like(comparison.expected)
    for tokens, output in zip(cut.pieces, outputs):
        if dim is None or output.shape != whole.index_select(dim, tokens).shape:
            return False
        whole.index_copy_(dim, tokens, output)
    return evidence.reproduces(whole)


def _independent(whole: Tensor, losses: Tensor, sizes: Tensor) -> bool:
    """Whether the shards' losses do make up the whole, so that running them alone is no mistake."""
    return any(whole.allclose(total) for total in (losses.sum(), losses @ sizes / sizes.sum()))


def pattern_of_tokens(evidence: Evidence, lead: Finding) -> Finding | None:
    """No mistake could be acted out, but where the errors lie still narrows the search."""
    cut = declared_cut(evidence)
    if not cut or UNEXPLAINED not in lead.advice or not (tokens := _first_map(evidence, cut)):
        return None
    if lead.tensor.endswith(".grad") or tokens.noun != "token":
        return None
    if tokens.only_at_seams():
        return replace(lead, advice=_AT_THE_SEAMS)
    later = list(tokens.stretches())[1:]
    if tokens.first_piece_is_right() and all(set(stretch.marks) != {"."} for stretch in later):
        advice = (
            "The first shard is right, and every later one wrong. Look for what depends on where "
            "a shard starts: its positions, its causal mask, or the earlier shards' keys."
        )
        return replace(lead, advice=advice)
    return None


def _first_map(evidence: Evidence, cut: Cut) -> TokenMap | None:
    return next(filter(None, (token_map(evidence, n, cut) for n in evidence.comparisons)), None)
