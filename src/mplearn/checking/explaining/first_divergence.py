"""After a failure, find the first submodule that is given right values and gives wrong ones.

A value that one device never has is not wrong for that alone: parallel code may have steps of its
own. It counts only if nothing that is computed from it is right either.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import Partial

from mplearn.checking.explaining.intermediates import Match, Numbers, one_devices_numbers
from mplearn.checking.judging.evidence import Evidence
from mplearn.checking.judging.ownership import format_names
from mplearn.checking.report import Departure, Finding
from mplearn.checking.running.probes import ModuleCall, Recording
from mplearn.wording import format_ranks

_GOOD = {Match.RIGHT, Match.TERM}
_BAD = {Match.PIECE, Match.FOREIGN}


@dataclass(frozen=True)
class _Passage:
    """One call of a submodule on one rank, seen in the direction in which the values flow."""

    member: int
    call: ModuleCall
    turn: int  # a child's comes before its parent's
    given: set[Match]
    gives: set[Match]


def first_departure(evidence: Evidence, lead: Finding) -> Departure | None:
    backward = lead.tensor != "output"
    if backward and lead.tensor not in evidence.comparisons:
        return None
    if not any(seen.has_submodules for seen in evidence.seen) or not evidence.recordings:
        return None
    if not (numbers := one_devices_numbers(evidence.reference, backward)):
        return None
    passages = [*_passages(evidence, numbers, backward)]
    wrong = [p for p in passages if p.gives & _BAD and _has_a_counterpart(evidence, p)]
    if sources := [p for p in wrong if not p.given & _BAD and (p.given & _GOOD or not backward)]:
        first = min(sources, key=lambda p: p.turn)
        return _described(evidence, first, sources, passages, backward)
    if wrong and any((p.given | p.gives) & _GOOD for p in passages):
        # Values flow from the first stage of a pipeline to the last, and gradients back.
        first = min(wrong, key=lambda p: (-p.member if backward else p.member, p.turn))
        return _described(evidence, first, wrong, passages, backward)
    return _own_parameter(evidence, lead, passages) if backward else None


def _passages(evidence: Evidence, numbers: Numbers, backward: bool) -> Iterator[_Passage]:
    recordings = evidence.recordings
    # A rank's own loss counts its shard in full, where the mean over the ranks is the true one.
    share = 1 / len(recordings) if backward and evidence.output_layout == Partial("avg") else 1
    tensors: dict[tuple[int, object], Tensor] = {}  # by member, and a key that ranks have in common
    places = []
    for member, recording in enumerate(recordings):
        for call in recording.calls:
            for slot, place in enumerate([*call.inputs, *call.outputs]):
                value = recording.values[place]
                if (tensor := value.backward if backward else value.forward) is not None:
                    tensors[member, (call.module, call.number, slot)] = tensor.double() * share
                    places.append((member, place))
    groups = _groups(evidence)

    def sums(member: int, key: object) -> Iterator[Tensor]:
        for group in groups:
            terms = [tensors[other, key] for other in group if (other, key) in tensors]
            if member in group and terms[1:] and len({term.shape for term in terms}) == 1:
                yield torch.stack(terms).sum(0)

    judged = numbers.judge([[tensor, *sums(*key)] for key, tensor in tensors.items()])
    for member, recording in enumerate(recordings):
        verdicts = {place: v for (m, place), v in zip(places, judged) if m == member}
        for place in _vouched_for(recording, verdicts, backward):
            if verdicts.get(place) in _BAD:
                verdicts[place] = Match.UNSURE
        for call in recording.calls:
            given, gives = (
                {verdicts[place] for place in side if place in verdicts}
                for side in (call.inputs, call.outputs)[:: -1 if backward else 1]
            )
            turn = -max(call.inputs, default=0) if backward else max(call.outputs, default=0)
            yield _Passage(member, call, turn, given, gives)


def _groups(evidence: Evidence) -> set[tuple[int, ...]]:
    """The sets of members that might add their partial sums."""
    groups = {event.group for event in evidence.calls()} | {tuple(evidence.members)}
    return {
        tuple(evidence.members[rank] for rank in group if rank in evidence.members)
        for group in groups
    }


def _vouched_for(recording: Recording, verdicts: dict[int, Match], backward: bool) -> set[int]:
    """The values from which a right one is computed."""
    good = {place for place, verdict in verdicts.items() if verdict in _GOOD}
    values = list(enumerate(recording.values))
    if backward:
        for place, value in values:
            if good.intersection(value.sources or ()):
                good.add(place)
        return good
    last = max(good, default=-1)
    for place, value in reversed(values):
        if place in good:
            good.update(value.sources or ())
        elif value.sources is None and place < last and recording.values[last].sources is None:
            good.add(place)  # without autograd, the order is all that is known
    return good


def _held(evidence: Evidence, passage: _Passage) -> list[str]:
    """The reference's parameters of which this submodule holds some part."""
    mine, inside = evidence.ownership.owners[passage.member], f"{passage.call.module}."
    held = {owner for name, owners in mine.items() if name.startswith(inside) for owner in owners}
    return [name for name in evidence.reference.parameters if name in held]


def _has_a_counterpart(evidence: Evidence, passage: _Passage) -> bool:
    """A helper that only the ranks have need not give anything that one device has."""
    parts, call = dict(evidence.reference.module.named_modules()), passage.call
    same_name = call.module in parts and not call.module.rpartition(".")[2].isdigit()
    same_class = any(type(part).__name__ == call.kind for part in parts.values())
    return same_name or same_class or len(_held(evidence, passage)) > 0


def _described(
    evidence: Evidence,
    first: _Passage,
    suspects: list[_Passage],
    passages: list[_Passage],
    backward: bool,
) -> Departure:
    # Where one shard is wrong, the right ones are incomplete too. Name the wrong one.
    alike = [p for p in suspects if p.call.module == first.call.module]
    if foreign := [p for p in alike if Match.FOREIGN in p.gives]:
        first, alike = min(foreign, key=lambda p: p.turn), foreign
    ranks = [evidence.seen[p.member].rank for p in alike if p.call.number == first.call.number]
    gives, given = "output", "input"
    if backward:
        gives, given = "input's gradient", "output's gradient"
    text = f"{_name(evidence, first)} is the first one whose {gives} differs from one "
    text += f"device's, on {format_ranks(ranks)}."
    if Match.FOREIGN not in first.gives:
        text += " Each rank has a correct part of that tensor, but some part is on no rank."
    if first.given & _BAD:
        text += f" Its {given} is wrong already, so look at the code that comes "
        text += f"{'after' if backward else 'before'} it in forward."
    elif Match.TERM in first.given:
        text += f" Its {given} is a partial sum: the ranks' values add up to one device's."
    elif first.given == {Match.RIGHT}:
        text += f" Its {given} still has the right values."
    inside = [
        p
        for p in passages
        if p.member == first.member and p.call.module.startswith(f"{first.call.module}.")
        if p.call.number == first.call.number and p.gives and p.gives <= _GOOD
    ]
    if inside and not first.given & _BAD:
        last = max(inside, key=lambda p: p.turn)
        how = "a correct partial sum" if Match.TERM in last.gives else "right"
        text += f" Inside it, `{last.call.module}` is the last submodule whose {gives} is {how}."
    phase = "backward" if backward else "forward"
    return Departure(first.call.module, phase, first.call.number, tuple(ranks), text)


def _own_parameter(evidence: Evidence, lead: Finding, passages: list[_Passage]) -> Departure | None:
    """The gradients between the submodules are right, and a parameter's is not."""
    name = lead.tensor.removesuffix(".grad")
    holders = [
        p
        for p in passages
        if evidence.seen[p.member].rank in lead.ranks and p.given
        if name in _held(evidence, p)
    ]
    if not holders:
        return None
    first = max(holders, key=lambda p: p.call.module.count("."))
    if any(p.given != {Match.RIGHT} for p in holders if p.call.module == first.call.module):
        return None
    text = (
        f"{_name(evidence, first, with_call=False)} is the first one with a wrong gradient. "
        "The gradient that arrives at its output is still right."
    )
    return Departure(first.call.module, "backward", first.call.number, lead.ranks, text)


def _name(evidence: Evidence, passage: _Passage, with_call: bool = True) -> str:
    call, held = passage.call, _held(evidence, passage)
    remarks = [f"of class `{call.kind}`"] if call.module.rpartition(".")[2].isdigit() else []
    calls = sum(c.module == call.module for c in evidence.recordings[passage.member].calls)
    if calls > 1 and with_call:
        remarks.append(f"call {call.number + 1} of {calls}")
    if not all(name.startswith(f"{call.module}.") for name in held):
        remarks.append(f"which holds the reference's {format_names(held)}")
    return f"Your submodule `{call.module}`" + (f" ({', '.join(remarks)})" if remarks else "")
