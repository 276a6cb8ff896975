"""Data-parallel replicas that read the same batches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from mplearn.tracing.hazards import Hazard
from mplearn.watching.steps.history import WRONG_EVERYWHERE, History
from mplearn.watching.steps.links import Links
from mplearn.wording import format_ranks

_WITHOUT_A_LOADER = 4  # fewer batches than this may be a smoke test's


def same_batch_hazards(histories: dict[int, History], links: Links) -> Iterator[Hazard]:
    alike: defaultdict[Any, list[History]] = defaultdict(list)
    for rank, history in sorted(histories.items()):
        if _reads_a_dataset(history):
            # Equal inputs with different losses can mean that each rank takes its part later.
            read = [(b.inputs, None if history.has_dropout else b.loss) for b in history.batches]
            # The ranks of one model have different places in it, and rightly share a batch.
            alike[links.training.of(rank)[0], links.place(rank), *read].append(history)
    for first, *others in alike.values():
        if replicas := [other.rank for other in others if _are_replicas(first, other, links)]:
            yield _hazard(first, (first.rank, *replicas))


def _reads_a_dataset(history: History) -> bool:
    """One fixed batch, or fresh random numbers, are a benchmark's or a test's."""
    batches = history.batches
    if any(None in (batch.loss, *batch.inputs) for batch in batches):
        return False  # the run has no values
    if any(batch.origin == "noise" for batch in batches) and batches[0].origin != "loader":
        return False
    needed = 2 if any(batch.origin == "loader" for batch in batches) else _WITHOUT_A_LOADER
    return len({batch.first for batch in batches}) >= needed


def _are_replicas(a: History, b: History, links: Links) -> bool:
    """Sharded or not, they must have optimized something."""
    return links.relation(a.rank, b.rank) == "data" and bool(a.weights and b.weights)


def _hazard(history: History, ranks: tuple[int, ...]) -> Hazard:
    message = (
        f"Data-parallel replicas read the same data: the first {len(history.batches)} batches are "
        f"equal on {format_ranks(ranks)}."
    )
    if any(batch.origin == "loader" for batch in history.batches):
        fix = (
            "Give each replica its own part of the data. Use a `DistributedSampler`, whose `rank` "
            "is the rank in the data-parallel group, not LOCAL_RANK. An `IterableDataset` must "
            "skip the other replicas' samples itself."
        )
    else:
        fix = (
            "Give each replica its own part of each batch, or add its rank in the data-parallel "
            "group to the seed that chooses the batches."
        )
    fails_on = f"{WRONG_EVERYWHERE}: {len(ranks)} ranks compute the same gradient"
    return Hazard("same_batch", ranks, history.batches[0].line, message, fails_on, fix)
