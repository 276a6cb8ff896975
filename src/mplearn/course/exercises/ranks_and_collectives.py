"""Lesson 02's exercises."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mplearn.checking import Budget, Case, Finding
from mplearn.checking.comparing import Setting
from mplearn.checking.judging.error_patterns import Comparison
from mplearn.checking.report import Explanation
from mplearn.course.advice import Advice, Fix, used_a_calls_result
from mplearn.course.exercise import GROUPS, Exercise, FunctionCase, random_tensor
from mplearn.course.exercises import off_limits
from mplearn.course.exercises.costs import all_gather_bytes, ring_all_reduce_bytes

_OWN_INPUT = "each rank returns its own input."
_ROOTED = "reduce", "broadcast", "gather", "scatter"
_COLLECTIVES = "reduce_scatter", "all_gather", "all_to_all", *_ROOTED


class _SumCase(FunctionCase):
    """Explains a wrong sum by the terms that each of its elements holds."""

    def _known_mistake(self, comparison: Comparison) -> Explanation | None:
        if known := super()._known_mistake(comparison):
            return known
        results = torch.stack([claim.values for claim in comparison.claims])
        counts = _count_terms(results, torch.stack(list(self.inputs)).flatten(1))
        if counts is None or counts.unique().numel() == 1:  # a plain factor has its own diagnosis
            return None
        shape, finished = comparison.expected.shape, (counts == 1).all(-1)

        def first(wrong: Tensor) -> str:
            member, element = wrong.nonzero()[0].tolist()
            index = [int(i) for i in torch.unravel_index(torch.tensor(element), shape)]
            terms = [
                f"{times} × " * (times > 1) + f"rank {rank}'s x"
                for rank, times in zip(self.members, counts[member, element].tolist())
                if times
            ]
            return f"on rank {self.members[member]}, element {index} is {' + '.join(terms) or 0}."

        if (repeated := (counts > 1).any(-1)).any():
            cause = "term_summed_twice"
            evidence = f"a term is counted more than once: {first(repeated)}"
            advice = (
                "Each term must be added once. Where a sum arrives that already includes this "
                "rank's term, it should replace what the rank has, not be added to it."
            )
        elif finished.any(0).all():
            cause = "result_not_gathered"
            evidence = f"every sum is finished on some rank, but not on all: {first(~finished)}"
            advice = "The adding is right. Now each finished piece must reach every other rank."
        else:
            cause = "output_not_summed"
            evidence = f"terms are missing: {first(~finished)}"
            advice = (
                "Some sums are finished on no rank. Follow one piece from call to call: it must "
                "gain a term from each of the n ranks, and lose none by being overwritten."
            )
        return Explanation(cause, evidence, advice)


def _count_terms(results: Tensor, terms: Tensor) -> Tensor | None:
    """How often each term occurs, as [result, element, term]. None if they are not such sums."""
    n = len(terms)
    candidates = torch.cartesian_prod(*[torch.arange(n + 1)] * n)
    distances = (results[:, None] - candidates.double() @ terms).abs()
    distance, nearest = distances.min(1)
    return candidates[nearest] if (distance < 1e-11).all() else None


def _summing_case(answer: Any, members: tuple[int, ...], terms: Tensor, budget: Budget) -> _SumCase:
    suspects = {
        Explanation(
            "local_result",
            _OWN_INPUT,
            "The sum is lost or never made. Return the buffer that holds it.",
        ): [*terms]
    }
    expected = [terms.sum(0)] * len(members)
    return _SumCase(answer, members, [*terms], expected, budget, suspects, off_limits.COLLECTIVES)


def _all_reduce_from_two(answer: Any, setting: Setting) -> Iterator[Case]:
    for members in GROUPS:
        terms = random_tensor(len(members), 12, 5, setting=setting)
        sent = ring_all_reduce_bytes(terms[0].numel(), len(members))
        budget = Budget(forward_bytes=sent, forward_calls=2, kinds=_COLLECTIVES)
        yield _summing_case(answer, members, terms, budget).run(setting)


def _ring_all_reduce(answer: Any, setting: Setting) -> Iterator[Case]:
    for members in GROUPS:
        n, length = len(members), 23
        terms = random_tensor(n, length, setting=setting)
        sent = 2 * all_gather_bytes(length, 1, n)
        budget = Budget(forward_bytes=sent, kinds=("send", "recv", "barrier"))
        yield _summing_case(answer, members, terms, budget).run(setting)


def _wrong_buffer(case: Case, lead: Finding) -> Iterator[Advice]:
    if lead.cause == "shape_mismatch" and "recv" in lead.advice:
        yield Fix(
            "The chunks differ in size, so size the buffer for the chunk that arrives, not for the one "
            "that leaves. Both ends must agree on which chunk that is.",
            cause="buffer_sized_for_own_shard",
        )


def _ring_shift(answer: Any, setting: Setting) -> Iterator[Case]:
    for members in GROUPS:
        tensors = random_tensor(len(members), 2, 5, setting=setting)
        suspects = {
            Explanation(
                "local_result", _OWN_INPUT, "Return the buffer that the receive has filled."
            ): [*tensors],
            Explanation(
                "ring_direction_reversed",
                "each rank has the tensor of the rank after it.",
                "The ring turns the wrong way. Send to the next rank; receive from the previous one.",
            ): [*tensors.roll(-1, 0)],
        }
        budget = Budget(forward_bytes=tensors[0].nbytes, kinds=("send", "recv", "barrier"))
        shifted = [*tensors.roll(1, 0)]
        yield FunctionCase(answer, members, [*tensors], shifted, budget, suspects).run(setting)


EXERCISES = [
    Exercise(
        "all_reduce_from_two", "all_reduce_from_two", _all_reduce_from_two, [used_a_calls_result]
    ).with_hints(
        "An all-reduce does two things: it adds, and it leaves the result everywhere. Several "
        "pairs of collectives do that, but in most of them some rank sends more than its share.",
        "Spread the adding evenly: after the first collective, each rank should hold the "
        "finished sum of one n-th of the rows.",
        "Cut x into n pieces along dimension 0. Use the collective that sums piece i onto rank "
        "i, into a new buffer. Then use the one that gives every rank all pieces, and join them.",
    ),
    Exercise("ring_all_reduce", "ring_all_reduce", _ring_all_reduce, [_wrong_buffer]).with_hints(
        "Passing whole tensors round the ring is over budget. Pass one chunk in each step, and "
        "go round twice: once to add, and once to share the finished chunks.",
        "In step k = 1, 2, ... of the first lap, rank r sends chunk (r - k) % n and adds what "
        "arrives to chunk (r - k - 1) % n. Which chunk is finished on rank r after n - 1 steps?",
        "Clone x and cut it with `tensor_split`; the chunks are views of the clone. In each of "
        "2(n - 1) steps, batch one send with one receive into a buffer shaped like the arriving "
        "chunk. The chunk that arrives is the one to send next. Add it in the first n - 1 steps, "
        "and copy it in the rest.",
    ),
    Exercise("repair_ring_shift", "ring_shift", _ring_shift).with_hints(
        "The values are right. Run it with `mplearn.run` and read `run.hazards`.",
        "NCCL works through each rank's calls in the order of issue. What is first in every "
        "rank's queue, and what does that need in order to finish?",
        "Either hand the send and the receive to torch together, so that they progress together, "
        "or have some ranks start with the receive. Make sure that it also works on 3 ranks.",
    ),
]
