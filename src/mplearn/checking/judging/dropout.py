"""Judge a run with dropout on. It cannot equal one device's, but the ranks must suit each other."""

import math
from collections.abc import Iterator, Sequence

from mplearn.checking.judging.evidence import Evidence
from mplearn.checking.report import Explanation, Finding
from mplearn.checking.running.masks import Mask, MaskWatcher
from mplearn.checking.running.reference import Reference, copies
from mplearn.errors import UsageError
from mplearn.wording import format_ranks

DROPOUT = "dropout"
_TWO_STREAMS = (
    "Dropout needs two RNG states: one that is the same on all ranks, for replicated tensors, and "
    "one that differs on each rank, for sharded tensors."
)


def reference_masks(reference: Reference) -> list[Mask]:
    with reference.running(), MaskWatcher() as watcher:
        reference.twin().train()(*copies(reference.inputs))
    if not watcher.masks:
        raise UsageError("dropout=True needs a reference with dropout, and p > 0.")
    return watcher.masks


def dropout_findings(evidence: Evidence, whole: Sequence[Mask]) -> Iterator[Finding]:
    ranks = tuple(seen.rank for seen in evidence.seen)
    output = evidence.comparisons.get("output")
    if output and not output.wrong and not any(seen.masks for seen in evidence.seen):
        advice = "The reference has dropout in training mode. Keep it, with the same probability."
        said = "nothing is dropped on the ranks."
        yield Explanation("dropout_missing", said, advice).at(DROPOUT, ranks)
    if apart := [name for name, comparison in evidence.comparisons.items() if comparison.disagree]:
        yield Finding(
            "replicas_differ",
            DROPOUT,
            ranks,
            f"with dropout on, the ranks' copies of the {apart[0]} differ.",
            f"They agree with dropout off. {_first_parting(evidence)}{_TWO_STREAMS}",
            cause="dropout_differs_on_replicas",
        )
    for number, uses in _in_step(evidence):
        alike = [
            (rank, mask)
            for rank, mask in uses
            for _, other in uses
            if mask.randomness and mask.randomness == other.randomness and mask.data != other.data
        ]
        if alike and _is_shard(alike[0][1], number, len(evidence.seen[0].masks), whole):
            twins = tuple(dict.fromkeys(rank for rank, _ in alike))
            yield Finding(
                "identical_masks",
                DROPOUT,
                twins,
                f"{format_ranks(twins)} use the same mask on different shards.",
                f"It is {_describe(number, alike[0][1])}. On one device each element is dropped "
                f"independently, but here all shards drop the same positions. {_TWO_STREAMS}",
                cause="dropout_same_on_shards",
            )
            return


def _in_step(evidence: Evidence) -> Iterator[tuple[int, list[tuple[int, Mask]]]]:
    """Every rank's first use of dropout, then every rank's second, and so on."""
    ranks = [seen.rank for seen in evidence.seen]
    for number, masks in enumerate(zip(*(seen.masks for seen in evidence.seen))):
        yield number, list(zip(ranks, masks))


def _is_shard(mask: Mask, number: int, uses: int, whole: Sequence[Mask]) -> bool:
    """Partial sums differ between ranks too, but have the whole's size and need one mask."""
    candidates = [whole[number]] if uses == len(whole) else whole
    return all(math.prod(mask.shape) != math.prod(other.shape) for other in candidates)


def _first_parting(evidence: Evidence) -> str:
    for number, uses in _in_step(evidence):
        masks = [mask for _, mask in uses]
        if len({m.data for m in masks}) == 1 and len({m.randomness for m in masks} - {None}) > 1:
            return (
                f"In {_describe(number, masks[0])}, the ranks use different masks on one tensor. "
            )
    return ""


def _describe(number: int, mask: Mask) -> str:
    return f"forward's dropout number {number + 1} (`{mask.call}` of a {list(mask.shape)} tensor)"
