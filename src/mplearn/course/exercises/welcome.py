"""Lesson 00's warm-up."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from mplearn.checking import Budget, Case
from mplearn.checking.comparing import Setting
from mplearn.checking.report import Explanation
from mplearn.course.advice import used_a_calls_result
from mplearn.course.exercise import ELEMENT, GROUPS, Exercise, FunctionCase, random_tensor

# One length for each group, so that an answer has to count. None divides by 2, 3 or 4.
_LENGTHS = (101, 103, 107, 109)


def _global_mean(answer: Any, setting: Setting) -> Iterator[Case]:
    for members, length in zip(GROUPS, itertools.cycle(_LENGTHS)):
        whole = 1 + random_tensor(length, setting=setting)
        n = len(members)
        pieces = whole.tensor_split(n)
        means = [piece.mean() for piece in pieces]
        suspects = {
            Explanation(
                "local_result",
                "each rank has the mean of its own piece only.",
                "No rank sees the others' numbers until they communicate. all_reduce changes the "
                "tensor that it is given, so the result must be made from that very tensor.",
            ): means,
            Explanation(
                "mean_of_rank_means",
                "this is the mean of the ranks' means.",
                f"The pieces hold {[len(piece) for piece in pieces]} numbers, so a number in a "
                "shorter piece counts for more than one in a longer piece. Each must count the same.",
            ): [torch.stack(means).mean()] * n,
            Explanation(
                "sum_of_rank_means",
                "this is the sum of the ranks' means.",
                "all_reduce adds. Which quantities stay meaningful when they are added over ranks?",
            ): [torch.stack(means).sum()] * n,
            Explanation(
                "assumes_equal_shards",
                "the right sum, divided by a count guessed from this rank's piece.",
                "The pieces differ in length, so no rank knows the whole count by itself.",
            ): [whole.sum() / (n * len(piece)) for piece in pieces],
            Explanation(
                "divided_by_local_count",
                "the right sum, divided by the length of this rank's piece.",
                "The sum is over all ranks, so the count must be too.",
            ): [whole.sum() / len(piece) for piece in pieces],
            Explanation(
                "divided_by_ranks",
                "the right sum, divided by the number of ranks.",
                f"That is the mean of {n} sums. The mean of the numbers divides by how many "
                "numbers there are, on all the ranks together.",
            ): [whole.sum() / n] * n,
            Explanation(
                "sum_instead_of_mean",
                "this is the sum of all the numbers.",
                "That is half the job. Divide it by how many numbers there are, on all the ranks "
                "together.",
            ): [whole.sum()] * n,
            Explanation(
                "output_not_summed",
                "this rank's own sum, divided by the right count.",
                "The count is over all ranks, so the sum must be too.",
            ): [piece.sum() / length for piece in pieces],
            Explanation(
                "divided_twice",
                "the sum of the ranks' means, divided by the right count.",
                "A mean has been divided once already. Add up the ranks' sums instead.",
            ): [torch.stack(means).sum() / length] * n,
        }
        budget = Budget(forward_bytes=2 * (n - 1) * ELEMENT)  # two numbers for each other rank
        case = FunctionCase(answer, members, pieces, [whole.mean()] * n, budget, suspects)
        yield case.run(setting)


EXERCISES = [
    Exercise("global_mean", "global_mean", _global_mean, [used_a_calls_result]).with_hints(
        "A mean is one number divided by another. Can each of the two be added up over ranks?",
        "all_reduce adds tensors, in place, and returns nothing. A length is a Python int, so "
        "it has to be put into a tensor first: `piece.new_tensor(...)` does that.",
        "Work out this rank's sum and its count. Add each up over the group. Only then divide.",
    )
]
