"""One mistake at a time is put into a right MLP, and `compare` must lead with its name."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Partial, Shard

import mplearn
from mplearn.checking.running.reference import Reference
from mplearn.parallel import copy_to_group, gather_from_group, reduce_from_group, take_shard
from tests.checking.handwritten import Block, SplitBlock, assert_finding, randn

X = torch.randn(4, 5, generator=torch.Generator().manual_seed(0))


class Pair(nn.Module):
    def __init__(self, up, down):
        super().__init__()
        self.w1, self.b1 = (
            nn.Parameter(take_shard(up.weight, 0)),
            nn.Parameter(take_shard(up.bias, 0)),
        )
        self.w2, self.b2 = nn.Parameter(take_shard(down.weight, 1)), nn.Parameter(down.bias.clone())

    def term(self, x, copy=copy_to_group):
        return F.linear(F.linear(copy(x), self.w1, self.b1).tanh(), self.w2)

    def forward(self, x):
        return reduce_from_group(self.term(x)) + self.b2


def lead(forward=Pair.forward, change=lambda pair, down: None):
    """The first finding for a model of two pairs, with the mistake in the second."""
    reference = nn.Sequential(
        *[layer for _ in "12" for layer in (nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))]
    )

    def shard(full):
        faulty = type("Faulty", (Pair,), {"forward": forward})(full[3], full[5])
        change(faulty, full[5])
        return nn.Sequential(Pair(full[0], full[2]), faulty)

    report = mplearn.compare(reference, shard, X, world_sizes=[3])
    assert not report and "3 ranks" in report.headline()
    return report.findings[0]


def test_an_input_gradient_that_is_not_summed():
    finding = lead(lambda self, x: reduce_from_group(self.term(x, copy=lambda x: x)) + self.b2)
    assert_finding(
        finding, "partial_gradient", "input_gradient_not_summed", (0, 1, 2), tensor="2.bias.grad"
    )


def test_an_all_reduce_whose_backward_sums_too():
    finding = lead(lambda self, x: copy_to_group(reduce_from_group(self.term(x))) + self.b2)
    assert_finding(finding, "scaled_gradient", "extra_all_reduce", 3, tensor="5.weight.grad")


def test_a_bias_before_the_sum():
    finding = lead(lambda self, x: reduce_from_group(self.term(x) + self.b2))
    assert_finding(
        finding, "repeated_term", "bias_added_on_every_rank", "5.bias", 3, tensor="output"
    )


def test_a_bias_before_the_sum_deep_in_the_model():
    class Early(Pair):
        def forward(self, x):
            return reduce_from_group(self.term(x) + self.b2)

    reference = nn.Sequential(
        nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 2)
    )
    report = mplearn.compare(reference, lambda f: nn.Sequential(Early(f[0], f[2]), f[3:]), X)
    assert_finding(
        report.findings[0], "repeated_term", "bias_added_on_every_rank", "2.bias", tensor="output"
    )


def test_a_residual_before_the_sum():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    class Early(Pair):
        def forward(self, x):
            return reduce_from_group(self.term(x) + x) + self.b2

    reference = Residual(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))
    report = mplearn.compare(reference, lambda full: Early(full[0], full[2]), X)
    assert_finding(
        report.findings[0], "repeated_term", "residual_added_on_every_rank", tensor="output"
    )


def test_a_bias_divided_among_the_ranks():
    finding = lead(lambda self, x: reduce_from_group(self.term(x) + self.b2 / 3))
    assert_finding(finding, "scaled_gradient", "mean_instead_of_sum", 3, tensor="5.bias.grad")
    finding = lead(change=lambda pair, down: pair.b2.data.div_(3))
    assert_finding(finding, "untraced_parameter", "parameter_divided_by_ranks", 3, tensor="1.b2")


def test_no_sum_at_all():
    assert_finding(
        lead(lambda self, x: self.term(x) + self.b2),
        "wrong_output",
        "output_not_summed",
        tensor="output",
    )


def test_a_detached_term():
    finding = lead(lambda self, x: reduce_from_group(self.term(x).detach()) + self.b2)
    assert_finding(finding, "missing_gradient", "detached_graph", tensor="5.weight.grad")


def test_parameters_that_are_fresh_float32_or_hidden():
    finding = lead(change=lambda pair, down: nn.init.normal_(pair.w2))
    assert_finding(finding, "untraced_parameter", "weights_not_copied", tensor="1.w2")
    finding = lead(change=lambda pair, down: setattr(pair, "b2", nn.Parameter(down.bias.float())))
    assert_finding(finding, "untraced_parameter", "wrong_dtype", "float32", tensor="1.b2")

    finding = lead(change=lambda pair, down: (delattr(pair, "b2"), vars(pair).update(b2=down.bias)))
    assert_finding(finding, "unowned_parameter", "missing_parameter", tensor="5.bias")


def test_an_unexplained_error_is_located_and_not_guessed_at():
    def forward(self, x):
        y = Pair.forward(self, x)
        return torch.cat([y[:2], y[2:].relu() + 1])

    assert_finding(lead(forward), "wrong_output", "unknown", "[2 3, :]", tensor="output")
    assert_finding(
        lead(lambda s, x: Pair.forward(s, x) * torch.nan),
        "wrong_output",
        "unknown",
        "NaN",
        tensor="output",
    )


@pytest.mark.parametrize(
    ("mistake", "kind", "cause"),
    [
        (lambda: 1 / 0, "exception", "unknown"),
        (
            lambda: dist.get_rank() or dist.recv(torch.ones(1), 1),
            "deadlock",
            "p2p_against_collective",
        ),
        (lambda: dist.all_reduce(torch.ones(dist.get_rank() + 2)), "mismatch", "shape_mismatch"),
        (lambda: dist.barrier(async_op=True), "hazard", "never_waited"),
    ],
)
def test_a_failed_run_is_a_finding(mistake, kind, cause):
    finding = lead(lambda self, x: (mistake(), Pair.forward(self, x))[1])
    assert_finding(finding, kind, cause, "test_diagnoses.py:", tensor="run")


class FirstSlice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return gather_from_group(x)

    @staticmethod
    def backward(ctx, grad):
        return grad.chunk(dist.get_world_size(), -1)[0]


class Columns(nn.Module):
    def __init__(self, weight, finish=lambda y: y):
        super().__init__()
        self.weight, self.finish = nn.Parameter(weight.clone()), finish

    def forward(self, x):
        return self.finish(F.linear(copy_to_group(x), self.weight))


def test_a_gather_whose_backward_takes_the_wrong_slice():
    def shard(full):
        return Columns(take_shard(full.weight, 0), FirstSlice.apply)

    finding = mplearn.compare(nn.Linear(5, 12, bias=False), shard, X, [3]).findings[0]
    assert_finding(finding, "wrong_slice", "wrong_shard", (1, 2), 0, tensor="weight.grad")


def test_ten_outputs_over_four_shards_become_eight():
    def shard(full):
        width = 10 // dist.get_world_size()
        return Columns(full.weight[width * dist.get_rank() :][:width])

    report = mplearn.compare(nn.Linear(5, 10, bias=False), shard, X, [2, 4], output=Shard(-1))
    assert_finding(report.findings[0], "unowned_parameter", "remainder_dropped", tensor="weight")
    assert_finding(report.findings[1], "wrong_output", "wrong_shape", 8, 10, tensor="output")
    assert [bool(case.findings) for case in report.cases] == [
        False,
        True,
    ] and "2 ranks" in report.headline()


class MeanSquare(nn.Linear):
    def forward(self, x):
        return super().forward(x).square().mean()


def test_summed_gradients_of_a_mean_loss_are_told_to_average():
    def add_up(module):
        for parameter in module.parameters():
            dist.all_reduce(parameter.grad)

    report = mplearn.compare(
        MeanSquare(5, 3), lambda full: full, X, [2], Shard(0), Partial("avg"), add_up
    )
    assert_finding(report.findings[0], "scaled_gradient", "sum_instead_of_mean")


def test_a_mistake_at_the_start_of_a_deep_model_reaches_the_output():
    def shard(full):
        first = Pair(full[0], full[2])
        first.forward = lambda x: first.term(x) + first.b2  # no sum
        return nn.Sequential(first, full[3:])

    rest = [layer for _ in range(48) for layer in (nn.GELU(), nn.Linear(5, 5))]
    reference = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5), *rest)
    lead = mplearn.compare(reference, shard, X).findings[0]
    assert (lead.kind, lead.tensor) == ("wrong_output", "output")


def test_a_broken_tie():
    layer = nn.Linear(5, 5)

    def shard(full):
        return nn.Sequential(full[0], full[1], copy.deepcopy(full[2]))

    finding = mplearn.compare(nn.Sequential(layer, nn.Tanh(), layer), shard, X).findings[0]
    assert_finding(finding, "partial_gradient", "untied_weights")


def test_an_unused_copy_is_not_told_to_send_its_gradient():
    class KeepsTheFullLayer(Pair):
        def __init__(self, full):
            super().__init__(full[0], full[2])
            self.up = full[0]

    full = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    lead = mplearn.compare(full, KeepsTheFullLayer, X).findings[0]
    assert_finding(lead, "missing_gradient", "holds_more_than_its_shard", "does not use")


@pytest.mark.parametrize(
    "broken",
    [
        "explaining.search.first_departure",
        "explaining.unsummed._nearest_first",
        "judging.error_patterns._missing_gradient",
    ],
)
def test_an_error_in_a_diagnosis_is_reported_and_the_verdict_stands(broken, monkeypatch):
    def fail(*args):
        raise RuntimeError("a bug of ours")

    monkeypatch.setattr(f"mplearn.checking.{broken}", fail)
    with pytest.warns(RuntimeWarning, match="a bug of ours"):
        report = mplearn.compare(Block(), lambda m: SplitBlock(m, lambda x: x), randn(4, 6), [2])
    assert report.findings[0].kind == "partial_gradient"
    assert "a bug of ours" in report.notes[0] and "a bug of ours" in report.advice()


def test_an_error_in_a_changed_run_of_the_reference_is_not_taken_for_a_bad_guess():
    reference = Reference(Block(), [randn(4, 6)], torch.Generator())
    assert reference.rerun(inputs=[randn(4, 5).double()], handle=lambda f, a, k: f(*a, **k)) is None
    with pytest.raises(ZeroDivisionError):
        reference.rerun(handle=lambda *call: 1 / 0)
