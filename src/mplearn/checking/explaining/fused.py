"""A matrix that fuses several, such as Q, K and V, was cut without regard to its parts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from mplearn.checking.judging.evidence import Evidence, Split, graph_nodes
from mplearn.checking.report import Finding
from mplearn.checking.running.reference import copies, upstream_gradient
from mplearn.wording import format_list

_CUTS = ("Split", "Unbind", "Slice", "Select", "IndexBackward", "IndexSelect")  # autograd's nodes
_REACH = 12  # nodes from a cut back to the parameter whose outputs it cuts
_MOST_SUSPECTS = 32  # each costs one forward pass of the reference
_SHOWN_RANKS = 3


def fused_matrix(evidence: Evidence, lead: Finding) -> Finding | None:
    """A rank that splits its shard as the whole is split computes with a reordered matrix."""
    if not evidence.splits:
        return None
    parts, reference = _parts(evidence), evidence.reference
    for part_by_part in (True, False):
        reordered = {
            name: values
            for name in parts
            if (values := _as_used(evidence, name, parts[name], part_by_part)) is not None
        }
        for names in _suspects(list(reordered)):
            if evidence.reproduces(reference.rerun({name: reordered[name] for name in names})):
                name = max(names, key=lambda name: reordered[name].dim())
                return _finding(evidence, lead, name, parts[name])
    lopsided = [name for name in parts if _is_lopsided(evidence.splits[name], parts[name])]
    gathers = any(e.kind != "all_reduce" for e in evidence.calls(phase="forward"))
    if not lopsided or gathers:
        return None
    name = lopsided[0]
    hint = (
        f"\nOne thing to check, though it does not explain all of the error: `{name}` is fused from "
        f"{len(parts[name])} parts, and {_holdings(evidence, name, parts[name])}."
    )
    return replace(lead, advice=lead.advice + hint)


def _suspects(names: list[str]) -> Iterator[list[str]]:
    layers = dict.fromkeys(name.rpartition(".")[0] for name in names)
    groups = [names, *([n for n in names if n.rpartition(".")[0] == layer] for layer in layers)]
    groups += [[name] for name in names]
    yield from map(list, [*dict.fromkeys(map(tuple, filter(None, groups)))][:_MOST_SUSPECTS])


def _parts(evidence: Evidence) -> dict[str, list[Tensor]]:
    """For each sharded parameter whose outputs the reference cuts up, the indices of each part.

    A part is what backward reaches from one output of a split, so neither names nor layouts matter.
    """
    model = evidence.reference.twin()
    names = {model.get_parameter(name): name for name in evidence.splits}
    found: dict[str, set[tuple[int, ...]]] = {name: set() for name in evidence.splits}
    with evidence.reference.running():
        output = model(*copies(evidence.reference.inputs))
        cuts = [node for node in graph_nodes(output.grad_fn) if node.name().startswith(_CUTS)]
        if not cuts:
            return {}
        arriving: dict[Any, Any] = {}
        for cut in cuts:
            cut.register_prehook(lambda grads, cut=cut: arriving.setdefault(cut, grads) and None)
        output.backward(upstream_gradient(output), retain_graph=True)
        for cut, gradients in list(arriving.items()):
            leaves = (getattr(node, "variable", None) for node in graph_nodes(cut, _REACH))
            near = [leaf for leaf in leaves if leaf is not None and leaf in names]
            for number, gradient in enumerate(gradients):
                if gradient is None or not near:
                    continue
                edge: Any = [GradientEdge(cut, number)]
                reached = torch.autograd.grad(
                    edge, near, [torch.randn_like(gradient)], retain_graph=True, allow_unused=True
                )
                for leaf, values in zip(near, reached):
                    if values is not None:
                        dim = evidence.splits[names[leaf]].dim
                        rows = values.to_dense().ne(0).movedim(dim, 0)[..., None].flatten(1)
                        found[names[leaf]].add(tuple(rows.any(1).nonzero()[:, 0].tolist()))
    partitions = {
        name: _partition(pieces, model.get_parameter(name).size(evidence.splits[name].dim))
        for name, pieces in found.items()
    }
    return {name: parts for name, parts in partitions.items() if parts}


def _partition(pieces: set[tuple[int, ...]], size: int) -> list[Tensor]:
    """The largest of the parts, if they cover everything once. A part may be cut again later."""
    parts: list[tuple[int, ...]] = []
    for piece in sorted(pieces, key=len, reverse=True):
        if 0 < len(piece) < size and all(set(piece).isdisjoint(part) for part in parts):
            parts.append(piece)
    return [torch.tensor(part) for part in sorted(parts)] if sum(map(len, parts)) == size else []


def _as_used(
    evidence: Evidence, name: str, parts: Sequence[Tensor], part_by_part: bool
) -> Tensor | None:
    """The parameter with each rank's entries put where that rank takes them to belong."""
    split, whole = evidence.splits[name], evidence.reference.parameters[name]
    size, sizes = whole.size(split.dim), [len(piece) for piece in split.pieces]
    if sum(sizes) != size or any(len(part) * mine % size for part in parts for mine in sizes):
        return None
    shares = [part.split([len(part) * mine // size for mine in sizes]) for part in parts]
    source = torch.empty(size, dtype=torch.long)
    for piece, due in zip(split.pieces, map(torch.cat, zip(*shares))):
        source[due if part_by_part else due.sort().values] = piece
    return None if source.equal(torch.arange(size)) else whole.index_select(split.dim, source)


def _shares(piece: Tensor, parts: Sequence[Tensor]) -> list[Fraction]:
    return [Fraction(int(torch.isin(part, piece).sum()), len(part)) for part in parts]


def _is_lopsided(split: Split, parts: Sequence[Tensor]) -> bool:
    return any(0 in _shares(piece, parts) for piece in split.pieces)


def _labels(name: str, parts: Sequence[Tensor]) -> list[str]:
    usual = {3: ["Q", "K", "V"], 2: ["K", "V"] if "kv" in name.lower() else ["gate", "up"]}
    return usual.get(len(parts), [f"part {number}" for number in range(len(parts))])


def _holdings(evidence: Evidence, name: str, parts: Sequence[Tensor]) -> str:
    lines = []
    for seen, piece in zip(evidence.seen[:_SHOWN_RANKS], evidence.splits[name].pieces):
        shares = zip(_shares(piece, parts), _labels(name, parts))
        held = [f"{'all' if share == 1 else share} of {label}" for share, label in shares if share]
        lines.append(f"rank {seen.rank} holds {format_list(held)}")
    return "; ".join(lines)


def _finding(evidence: Evidence, lead: Finding, name: str, parts: Sequence[Tensor]) -> Finding:
    split = evidence.splits[name]
    fused = (
        f"The reference splits `{name}` along dimension {split.dim} into parts of "
        f"{format_list([str(len(part)) for part in parts])} (call them "
        f"{format_list(_labels(name, parts))})."
    )
    in_sections = all(part[-1] - part[0] + 1 == len(part) for part in parts)
    if in_sections and all((piece.diff() == 1).all() for piece in split.pieces):
        cause = "fused_matrix_cut_as_block"
        said = (
            f"{name} is sharded as one block: {_holdings(evidence, name, parts).partition(';')[0]}."
        )
        advice = (
            f"{fused} Here {_holdings(evidence, name, parts)}. But each rank splits its shard as "
            "if it held some of each part. Doing that on one device gives your output. Split the "
            "matrix into its parts first, take this rank's shard of each part, and concatenate "
            "those. Do the same with the bias."
        )
    else:
        cause = "fused_matrix_wrong_layout"
        said = f"{name} is stored in one order, and split in another."
        advice = (
            f"{fused} They lie {'one after another' if in_sections else 'interleaved'}. The ranks' "
            "shards are not in the order that forward assumes. Reordering the reference in that "
            "way gives your output. Use one layout both to shard the weight and to split its "
            "output."
        )
    return replace(lead, kind="wrong_slice", evidence=said, advice=advice, cause=cause)
