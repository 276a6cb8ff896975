import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mplearn
from mplearn.checking import Budget
from mplearn.checking.judging.budgets import overspending
from mplearn.checking.running.ranks import Observation
from mplearn.parallel import ParallelMLP
from mplearn.tracing import Trace
from tests.checking.handwritten import assert_finding

TOKENS, WIDTH, HIDDEN, BLOCKS, ELEMENT = 200, 4, 48, 6, 8


def model():
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))
            for _ in range(BLOCKS)
        )
    )


def plain(full):
    return nn.Sequential(*map(ParallelMLP.from_sequential, full))


class Recomputing(nn.Module):
    def __init__(self, full):
        super().__init__()
        self.blocks = plain(full)

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def half_the_activations(ranks):
    return Budget(peak_bytes=BLOCKS * TOKENS * HIDDEN // ranks * ELEMENT)


def compare(shard, budget=half_the_activations, **options):
    x = torch.randn(TOKENS, WIDTH)
    return mplearn.compare(model(), shard, x, world_sizes=(2,), budget=budget, **options)


def test_recomputing_passes_and_keeping_everything_fails(on_backend):
    passed = compare(lambda full: Recomputing(full), **on_backend(2))
    assert passed, passed
    assert "peak memory" in repr(passed)
    (finding,) = compare(plain, **on_backend(2)).findings
    facts = (0, 1), "backward", "230,400"
    assert_finding(
        finding, "too_much_memory", "too_much_saved_for_backward", *facts, tensor="peak memory"
    )


def test_the_peak_is_the_modules_own_and_the_limit_is_inclusive():
    linear, x = nn.Linear(5, 7, bias=False), torch.randn(3, 5)
    # The weight and its gradient, the output, and the input's gradient.
    peak = (2 * 35 + 21 + 15) * ELEMENT

    def within(limit):
        budget = Budget(peak_bytes=limit)
        return mplearn.compare(linear, lambda full: full, x, (1, 3), budget=lambda _: budget)

    assert [case.peak_bytes for case in within(peak).cases] == [[peak], [peak] * 3]
    assert within(peak).passed
    (finding,) = within(peak - 1).findings
    assert f"{peak} B" in finding.evidence


def test_a_subgroup_and_what_comes_after_backward_are_measured():
    def wasteful(module):
        torch.zeros(100_000)

    report = mplearn.compare(
        nn.Linear(2, 2),
        lambda full, group: full,
        torch.randn(3, 2),
        (2,),
        after_backward=wasteful,
        subgroup=True,
        budget=lambda _: Budget(peak_bytes=10_000),
    )
    (finding,) = report.findings
    assert finding.ranks == (1, 2)
    assert finding.cause == "unknown"


def test_nothing_is_measured_unless_the_budget_asks():
    report = compare(plain, budget=None)
    assert report.passed
    assert report.cases[0].peak_bytes == []
    assert "peak memory" not in repr(report)


def test_a_budget_is_never_skipped_for_want_of_a_measurement():
    with pytest.raises(mplearn.UsageError, match="was not measured"):
        list(overspending(Trace([()]), [Observation(0)], Budget(peak_bytes=1)))
