"""Before any step is judged: do the ranks start from the reference's weights, and have all of them?"""

from collections.abc import Iterator, Sequence

import torch

from mplearn.checking.judging.ownership import DROPS_REMAINDER
from mplearn.checking.report import Explanation
from mplearn.checking.verifying.placing import Placements
from mplearn.checking.verifying.records import TensorHistory
from mplearn.checking.verifying.verdict import StepFinding
from mplearn.wording import format_ranks

_ONE_SEED = "Set one seed on every rank before you build the model."


def different_starts(
    foreign: Sequence[TensorHistory],
    held: Sequence[TensorHistory],
    reference: Sequence[TensorHistory],
) -> Iterator[StepFinding]:
    shapes = {history.name: history.start.shape for history in reference}
    for name in dict.fromkeys(history.name for history in foreign):
        ranks = sorted({history.rank for history in foreign if history.name == name})
        copies = [history for history in held if history.name == name and history.names]
        are_whole = len(copies) > 1 and all(each.start.shape == shapes.get(name) for each in copies)
        # Pipeline stages may reuse a name, but then each has only a part of the model.
        has_all = len(held) >= len(reference) * len({history.rank for history in held})
        said = f"a different start: on {format_ranks(ranks)}, its first values are not the reference's."
        if (
            are_whole
            and has_all
            and any(not each.values.equal(copies[0].values) for each in copies)
        ):
            cause = "init_differs_on_replicas"
            advice = (
                f"Its replicas differ from one another, so they are different models. {_ONE_SEED} Or "
                "broadcast rank 0's parameters, as DDP does."
            )
        else:
            cause = "weights_not_copied"
            advice = (
                f"That can be right, but such runs cannot be compared. {_ONE_SEED} Build or load the "
                "whole model, and then take each rank's shard from it. If the script resumes from a "
                "checkpoint that it writes, turn that off."
            )
        yield StepFinding.of(
            Explanation(cause, said, advice, "different_start").at(name, ranks), 1, name
        )


def unowned(
    reference: Sequence[TensorHistory], placements: Sequence[Placements], world_size: int
) -> Iterator[StepFinding]:
    """The elements that learn on one rank, and that no rank has."""
    unplaced = [values for each in placements for values in each.unplaced.values()]
    for whole in reference:
        holdings = [holding for each in placements for holding in each.holdings[whole]]
        lost = torch.stack([whole.gradient(number) != 0 for number in whole.steps]).any(0)
        lost &= ~torch.isin(whole.values.flatten(), torch.cat([torch.empty(0).double(), *unplaced]))
        for where in (
            *(h.where for h in holdings),
            *(w for p in placements for w in p.twins[whole]),
        ):
            lost[where] = False
        if not lost.any():
            continue
        size, ranks = len(lost), sorted({holding.history.rank for holding in holdings})
        said = (
            f"missing: no rank has {int(lost.sum()) if holdings else 'any'} of its {size} elements."
        )
        if not holdings:
            cause = "missing_parameter"
            advice = "No optimizer has it, and no forward pass uses it. Is its layer left out?"
        elif sum(len(holding.where) for holding in holdings) % size == 0:
            cause = "wrong_shard"
            said += f" Instead, {format_ranks(ranks)} have some of the others twice or more."
            advice = (
                "Each rank must take its own shard, by its rank in the group that shards the tensor. "
                "That may differ from its global rank, and from its local rank."
            )
        else:
            cause, advice = "remainder_dropped", DROPS_REMAINDER
        explanation = Explanation(cause, said, advice, "unowned_parameter")
        yield StepFinding.of(explanation.at(whole.name, ranks or range(world_size)), 1, whole.name)
