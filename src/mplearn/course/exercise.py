"""What an exercise is made of, and the pieces that their graders share."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mplearn.checking.comparing import Setting, members_of
from mplearn.checking.judging import budgets
from mplearn.checking.judging.budgets import Budget
from mplearn.checking.judging.error_patterns import Comparison, Explanation, explain_output
from mplearn.checking.judging.first_pass import changed_input
from mplearn.checking.judging.ownership import Claim, positions
from mplearn.checking.report import Case, Finding, InterfaceError, case_label
from mplearn.checking.running.ranks import Observation, join, watching
from mplearn.checking.running.reference import copies, differ
from mplearn.course.advice import Adviser
from mplearn.launch import device

ELEMENT = torch.float64.itemsize  # checks run in float64

# Three ranks first: there a factor of n cannot be mistaken for n - 1 or for 2.
GROUPS = (members_of(3), members_of(2), members_of(4), members_of(3, subgroup=True))


@dataclass(frozen=True, kw_only=True)
class Exercise:
    id: str
    lesson: str  # the notebook's name, without .ipynb
    answer_name: str  # the function or class that the answer cell defines
    hints: tuple[str, str, str]  # a nudge, a pointer, an outline
    cases: Callable[[Any, Setting], Iterator[Case]]  # runs an answer, one case after another
    broken: str | None = None  # for a repair: the answer cell as the learner first finds it
    is_blind: bool = False  # for a repair: the check says nothing until the code is changed
    advisers: Sequence[Adviser] = ()  # for mistakes that the general advice does not fit


def ring_all_reduce_bytes(elements: int, ranks: int) -> float:
    return 2 * (ranks - 1) * elements * ELEMENT / ranks


def largest_share(size: int, ranks: int) -> int:
    return math.ceil(size / ranks)


def random_tensor(*shape: int, setting: Setting) -> Tensor:
    generator = torch.Generator().manual_seed(setting.seed + 1)  # parameters use the seed itself
    return torch.randn(shape, generator=generator, dtype=torch.float64)


@dataclass
class FunctionCase:
    """For an exercise without gradients: each rank calls `answer(x, group)` on its own `x`."""

    answer: Callable[[Any, dist.ProcessGroup], Any]
    members: tuple[int, ...]
    inputs: Sequence[Tensor]  # by member, like all that follow
    expected: Sequence[Tensor]
    budget: Budget
    # What known mistakes would return, by their evidence and advice.
    suspects: Mapping[tuple[str, str], Sequence[Tensor]] = field(default_factory=dict)
    off_limits: Collection[str] = ()

    def run(self, setting: Setting) -> Case:
        seen, trace, findings = setting.observe(self._on_rank, self.members)
        if not seen:
            return Case(case_label(self.members), findings)
        findings += filter(None, [self._judge(seen)])
        findings += [*changed_input(seen), *budgets.overspending(trace, seen, self.budget)]
        costs = budgets.costs(trace, self.budget, phases=["forward"])
        return Case(case_label(self.members), findings, ["result"], costs, trace)

    def _on_rank(self) -> Observation | None:
        group = join(self.members)
        if group is None:
            return None
        torch.set_default_dtype(torch.float64)
        seen = Observation(dist.get_rank())
        original = [self.inputs[dist.get_rank(group)].to(device())]
        given = copies(original)
        with watching(self.off_limits, seen.borrowed):
            result = self.answer(given[0], group)
        if not isinstance(result, Tensor):
            raise InterfaceError(
                f"The function must return a tensor, but it returned {result!r:.60}."
            )
        seen.output, seen.changed_input = result.detach(), differ(given, original)
        return seen

    def _judge(self, seen: Sequence[Observation]) -> Finding | None:
        results = [observation.output for observation in seen if observation.output is not None]
        for rank, result, expected in zip(self.members, results, self.expected):
            if result.shape != expected.shape:
                evidence = f"wrong shape: {list(result.shape)}, not {list(expected.shape)}."
                advice = "Check which tensor is returned."
                if result.numel() == expected.numel():
                    advice = "It has the right number of elements. Reshape it before you return it."
                return Finding("wrong_output", "result", (rank,), evidence, advice)
        if all(expected.equal(self.expected[0]) for expected in self.expected):
            whole = self.expected[0]
            wheres = [positions(whole)] * len(seen)
        else:
            whole = torch.stack(list(self.expected))
            wheres = list(positions(whole))
        claims = [
            Claim(rank, where.flatten(), result.double().flatten())
            for rank, where, result in zip(self.members, wheres, results)
        ]
        return explain_output(Comparison("result", whole, claims, len(seen)), self._known_mistake)

    def _known_mistake(self, comparison: Comparison) -> Explanation | None:
        for (evidence, advice), values in self.suspects.items():
            pairs = zip(comparison.claims, values)
            if all(comparison.close(claim.values, value.flatten()) for claim, value in pairs):
                return "wrong_output", evidence, advice
        return None
