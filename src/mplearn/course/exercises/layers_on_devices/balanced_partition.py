"""The grader for lesson 07's first exercise: the quickest cuts that fit in memory."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

from mplearn.checking import Case, Finding
from mplearn.checking.comparing import Setting
from mplearn.checking.report import UNKNOWN
from mplearn.course.advice import Advice
from mplearn.course.exercise import attempt
from mplearn.course.exercises import off_limits
from mplearn.wording import count

_LARGE_BLOCKS, _LARGE_STAGES = 60, 8


class PartitionProblem(NamedTuple):
    times: list[int]
    sizes: list[int]
    stages: int
    capacity: int

    def __str__(self) -> str:
        if len(self.times) == _LARGE_BLOCKS:
            return f"{len(self.times)} blocks, stages={self.stages}, capacity={self.capacity}"
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items())

    def best(self) -> float:
        """The least time that the slowest stage can take. Infinite if nothing fits."""
        times = [0, *itertools.accumulate(self.times)]
        sizes = [0, *itertools.accumulate(self.sizes)]
        best = [0.0] + [math.inf] * len(self.times)  # for the first so many blocks
        for _ in range(self.stages):
            best = [
                min(
                    (
                        max(best[start], times[stop] - times[start])
                        for start in range(stop)
                        if sizes[stop] - sizes[start] <= self.capacity
                    ),
                    default=math.inf,
                )
                for stop in range(len(best))
            ]
        return best[-1]


def cases(answer: Any, setting: Setting) -> Iterator[Case]:
    for label, problems in _problems(random.Random(setting.seed)).items():
        ask = partial(_ask, answer, problems)
        tried = attempt(ask, setting.simulated(), off_limits=off_limits.PARTITION)
        wrong = (finding for counts in tried.results for finding in map(_judge, problems, counts))
        findings = [*tried.findings, *tried.overspent, *itertools.islice(filter(None, wrong), 1)]
        yield Case(label, findings, ["cuts"] if tried.results else [])


def _ask(answer: Any, problems: Sequence[PartitionProblem], _group: object) -> list[Any]:
    results = (answer(list(times), list(sizes), *limits) for times, sizes, *limits in problems)
    return [list(counts) if isinstance(counts, Iterator) else counts for counts in results]


def _problems(generator: random.Random) -> dict[str, list[PartitionProblem]]:
    def drawn(blocks: int, stages: int, slack: float) -> PartitionProblem:
        times, sizes = ([generator.randint(low, 9) for _ in range(blocks)] for low in (0, 1))
        return PartitionProblem(times, sizes, stages, math.ceil(slack * sum(sizes) / stages))

    def some(slack: float) -> list[PartitionProblem]:
        return [drawn(blocks, stages, slack) for blocks in range(5, 11) for stages in (2, 3, 4)]

    encoder = [0, 2, 2, 2, 2, 2, 2, 0], [16, 3, 3, 3, 3, 3, 3, 1]
    return {
        "ample memory": [
            PartitionProblem([0, 2, 2, 2, 2, 2, 2, 5], [1] * 8, 3, 100),
            PartitionProblem(
                [9, 1, 1, 1], [1] * 4, 3, 100
            ),  # two stages would be as quick as three
            PartitionProblem([1, 1, 1, 9], [1] * 4, 4, 100),
            PartitionProblem([3, 0, 4], [1] * 3, 1, 100),
            *some(slack=4),
        ],
        "tight memory": [
            *(PartitionProblem(*encoder, 3, capacity) for capacity in (20, 19, 16, 15)),
            PartitionProblem([1] * 4, [3] * 4, 3, 5),  # every block fits, and so does the total
            *some(slack=1.3),
            *some(slack=1.1),
        ],
        f"{_LARGE_BLOCKS} blocks": [drawn(_LARGE_BLOCKS, _LARGE_STAGES, slack=1.15)],
    }


def _judge(problem: PartitionProblem, counts: Any) -> Finding | None:
    def wrong(evidence: str, advice: str, kind: str = "wrong_output", *, cause: str) -> Finding:
        given = f"Given {problem}, you returned {counts!r:.80}."
        return Finding(kind, "cuts", (), evidence, f"{given}\n{advice}", cause=cause)

    best, blocks = problem.best(), len(problem.times)
    if counts is None:
        if best == math.inf:
            return None
        cause, advice = UNKNOWN, "Return None only if no cuts fit at all."
        if problem._replace(capacity=problem.capacity - 1).best() == math.inf:
            cause = "capacity_off_by_one"
            advice += " A stage may fill its capacity exactly."
        elif problem._replace(capacity=sum(problem.sizes)).best() < best:
            cause = "partition_gives_up_early"
            advice += " The quickest cuts are too large here, but slower ones fit."
        return wrong("None, though there are cuts that fit.", advice, cause=cause)
    if not isinstance(counts, list | tuple) or not all(isinstance(n, Integral) for n in counts):
        advice = "Return how many blocks each stage has, such as [2, 3, 3]."
        return wrong("not a list of whole numbers.", advice, "interface", cause="wrong_return_type")
    if sum(counts) != blocks or min(counts) < 0:
        advice = (
            "Return how many blocks each stage has, not where the cuts are, the last stage too."
        )
        said = f"the counts must add up to {blocks}."
        return wrong(said, advice, "interface", cause="partition_wrong_total")
    if len(counts) > problem.stages:
        advice = "There are no more devices than `stages`. If the blocks need more, return None."
        said = f"{len(counts)} stages, not {problem.stages}."
        return wrong(said, advice, cause="wrong_stage_count")
    if len(counts) < problem.stages or 0 in counts:
        advice = (
            "Every stage needs a block. Filling each to the brim can leave none for the last: "
            "cutting a stage in two never makes anything slower or larger."
        )
        used = sum(map(bool, counts))
        said = f"{count(used, 'stage')} with blocks, not {problem.stages}."
        return wrong(said, advice, cause="wrong_stage_count")

    sizes, slowest = _totals(problem.sizes, counts), max(_totals(problem.times, counts))
    if max(sizes) > problem.capacity:
        evidence = f"stage {sizes.index(max(sizes))} holds {max(sizes)}, over {problem.capacity}."
        cause = "partition_over_capacity"
        advice = "Memory is a limit, not a cost: slower cuts that fit beat quicker ones that don't."
        if best == math.inf:
            cause, advice = "partition_infeasible", "No cuts fit here, so the answer is None."
        return wrong(evidence, advice, "too_much_memory", cause=cause)
    if slowest > best:
        cause = "partition_unbalanced"
        advice = (
            f"Your stages take {_totals(problem.times, counts)}. The best cuts need not give equal "
            "counts, equal sizes, or each stage the average time: one large block can rule that out."
        )
        if max(sizes) < problem.capacity and (
            problem._replace(capacity=problem.capacity - 1).best() == slowest
        ):
            cause = "capacity_off_by_one"
            advice = "The best cuts fill a stage's capacity exactly, which is allowed."
        said = f"the slowest stage takes {slowest}, and {best:.0f} is possible."
        return wrong(said, advice, cause=cause)
    return None


def _totals(values: Sequence[int], counts: Sequence[int]) -> list[int]:
    cuts = [0, *itertools.accumulate(counts)]
    return [sum(values[start:stop]) for start, stop in itertools.pairwise(cuts)]


def too_slow(case: Case, lead: Finding) -> Iterator[Advice]:
    if case.label != f"{_LARGE_BLOCKS} blocks" or "timeout" not in lead.advice:
        return
    ways = math.comb(_LARGE_BLOCKS - 1, _LARGE_STAGES - 1)
    yield Advice(
        f"It is right on the small problems, but ran out of time on this one. There are {ways:,} "
        f"ways to cut {_LARGE_BLOCKS} blocks into {_LARGE_STAGES} stages: too many to try. If you "
        "knew the slowest stage's time, could you find the cuts in one pass?",
        cause="search_too_slow",
    )
