"""`compare` passes every right way to shard, whatever it looks like, and refuses bad arguments."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

import mplearn
from mplearn.checking import Budget, Indexed, OnRank
from mplearn.parallel import ColumnParallelLinear, ParallelMLP, RowParallelLinear
from mplearn.parallel import copy_to_group as copy_to
from mplearn.parallel import reduce_from_group as reduce_from
from mplearn.parallel import take_shard as take
from tests.checking.handwritten import assert_lead
from tests.support import assert_same

X = torch.randn(6, 5, generator=torch.Generator().manual_seed(0))


def mlp():
    return nn.Sequential(nn.Linear(5, 11), nn.Tanh(), nn.Linear(11, 7))


def sum_gradients(module, op=dist.ReduceOp.SUM):
    for parameter in module.parameters():
        dist.all_reduce(parameter.grad, op)


@pytest.mark.parametrize("subgroup", [False, True])
def test_the_librarys_mlp_passes(subgroup, on_backend):
    options = on_backend(3 + subgroup)
    report = mplearn.compare(
        mlp(), ParallelMLP.from_sequential, X, [3], subgroup=subgroup, **options
    )
    assert report.passed and report.findings == []


def test_on_simulated_gpus_a_misplaced_tensor_is_a_finding():
    def careless(full):
        full.register_forward_hook(lambda module, inputs, y: y + torch.zeros(7))
        return full

    assert mplearn.compare(mlp(), ParallelMLP.from_sequential, X, subgroup=True, gpus=True)
    assert mplearn.compare(mlp(), careless, X)
    (finding,) = mplearn.compare(mlp(), careless, X, gpus=True).findings
    assert (finding.kind, finding.cause) == (
        "hazard",
        "device",
    ) and "torch.zeros(7)" in finding.message


def test_the_reference_and_the_random_state_are_left_alone():
    reference = mlp()
    before, state = copy.deepcopy(reference.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        assert mplearn.compare(reference, ParallelMLP.from_sequential, X)
    assert_same(reference.state_dict(), before)
    assert reference.training and reference[0].weight.grad is None
    assert torch.get_rng_state().equal(state) and torch.get_default_dtype() == torch.float32


class FlatAndPadded(nn.Module):
    """Everything renamed, transposed, fused into one vector, and padded."""

    def __init__(self, full):
        super().__init__()
        parts = [
            take(full[0].weight, 0).T,
            take(full[0].bias, 0),
            take(full[2].weight, 1).T,
            full[2].bias,
        ]
        self.shapes = [part.shape for part in parts]
        self.flat = nn.Parameter(torch.cat([*(part.flatten() for part in parts), torch.rand(3)]))

    def forward(self, x):
        parts = self.flat[:-3].split([shape.numel() for shape in self.shapes])
        w1, b1, w2, b2 = (part.view(shape) for part, shape in zip(parts, self.shapes))
        return reduce_from(torch.tanh(copy_to(x) @ w1 + b1) @ w2) + b2


def test_shards_locate_themselves():
    assert mplearn.compare(mlp(), FlatAndPadded, X)


def test_output_pieces_may_have_any_sizes():
    class LastRankHasTheRest(nn.Module):
        def __init__(self, full):
            super().__init__()
            rank = dist.get_rank()
            end = None if rank == dist.get_world_size() - 1 else rank + 1
            self.weight = nn.Parameter(full.weight[rank:end].clone())

        def forward(self, x):
            return F.linear(copy_to(x), self.weight)

    assert mplearn.compare(nn.Linear(5, 9, bias=False), LastRankHasTheRest, X, output=Shard(-1))


def test_ties_buffers_dropout_frozen_weights_and_zero_gradients():
    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
            self.head.weight = self.embed.weight
            self.attention = nn.MultiheadAttention(
                4, 2, dropout=0.5
            )  # its key bias has no gradient
            self.unused, self.frozen = nn.Linear(2, 2), nn.LayerNorm(4).requires_grad_(False)
            self.register_buffer("scale", torch.arange(4.0))

        def forward(self, tokens):
            x = F.dropout(self.frozen(self.embed(tokens)) * self.scale, 0.5, self.training)
            return self.head(self.attention(x, x, x)[0])

    assert mplearn.compare(Awkward(), lambda full: full, torch.tensor([1, 4, 4, 8]))


def zigzag(size, rank, ranks):
    pieces = torch.arange(size).tensor_split(2 * ranks)
    return torch.cat([pieces[rank], pieces[-1 - rank]])


@pytest.mark.parametrize("layout", [Shard(0), Indexed(0, zigzag)])
def test_data_parallelism_needs_its_gradients_summed(layout):
    options = {"input": layout, "output": layout, "world_sizes": (2, 3)}
    report = mplearn.compare(mlp(), lambda full: full, X, after_backward=sum_gradients, **options)
    assert report and {event.phase for event in report.cases[0].trace[0]} == {"backward"}
    report = mplearn.compare(mlp(), lambda full: full, X, **options)
    assert_lead(report, "partial_gradient", "replicated_gradient_not_summed")


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 4), nn.Linear(4, 3)

    def forward(self, x, labels):
        return F.cross_entropy(self.second(self.first(x)), labels, reduction="sum")


LABELS = torch.tensor([0, 2, 1, 1, 0, 2])


def test_several_inputs_and_a_module_with_its_own_loss():
    options = {"input": (Shard(0), Shard(0)), "output": Partial(), "after_backward": sum_gradients}
    assert mplearn.compare(WithLoss(), lambda full: full, (X, LABELS), **options)


@pytest.mark.parametrize("factor", [1, 2])
def test_pipeline_stages_with_a_step_of_their_own(factor):
    def step(stage, x, labels):
        hidden, gradient = torch.empty(2, 6, 4)
        if dist.get_rank() == 0:
            hidden = stage(x)
            dist.send(hidden.detach(), 1)
            dist.recv(gradient, 1)
            hidden.backward(factor * gradient)
            return None
        dist.recv(hidden, 0)
        hidden = hidden.clone().requires_grad_()
        loss = F.cross_entropy(stage(hidden), labels, reduction="sum")
        loss.backward()
        dist.send(hidden.grad, 0)
        return loss

    def stage(full):
        return [full.first, full.second][dist.get_rank()]

    layouts = {"input": (OnRank(0), OnRank(-1)), "output": OnRank(-1)}
    report = mplearn.compare(WithLoss(), stage, (X, LABELS), [2], step=step, **layouts)
    assert [finding.kind for finding in report.findings] == ["scaled_gradient"] * 3 * (factor - 1)


def test_costs_are_reported_and_a_budget_is_enforced():
    def gathering(full):
        column = ColumnParallelLinear.from_linear(full[0], gather_output=True)
        return nn.Sequential(
            column, full[1], RowParallelLinear.from_linear(full[2], input_is_parallel=False)
        )

    def budget(n):
        return Budget(forward_bytes=2 * (n - 1) / n * 6 * 7 * 8, parameter_bytes=(13 * 6 + 7) * 8)

    def kinds(shard):
        return [f.kind for f in mplearn.compare(mlp(), shard, X, [2], budget=budget).findings]

    assert kinds(ParallelMLP.from_sequential) == []
    assert kinds(gathering) == ["too_much_communication"]
    assert kinds(lambda full: full) == ["too_much_memory"]
    case = mplearn.compare(mlp(), ParallelMLP.from_sequential, X, [2]).cases[0]
    assert case.parameter_bytes == [(13 * 6 + 7) * 8, (13 * 5 + 7) * 8]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"reference": len}, "must be an nn.Module"),
        ({"shard": nn.Linear(1, 1)}, "must be a function"),
        ({"world_sizes": 2}, "must list rank counts"),
        ({"world_sizes": ()}, "must list rank counts"),
        ({"input": 0}, "must be a layout"),
        ({"output": Shard(2)}, "along dimension 2"),
        ({"input": (Replicate(), Replicate())}, "2 layouts for 1"),
        ({"example": torch.ones(2, 2)}, "reference itself fails"),
        ({"reference": nn.LSTM(5, 2)}, "one tensor"),
        ({"step": print}, "its own loss"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(mplearn.UsageError, match=words):
        mplearn.compare(
            **{"reference": mlp(), "shard": lambda full: full, "example": X, **arguments}
        )


def test_a_true_zero_gradient_is_not_judged_by_its_rounding():
    def shard(full):
        return nn.Sequential(ColumnParallelLinear.from_linear(full[0], gather_output=True), full[1])

    reference = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8))  # the first bias changes nothing
    assert mplearn.compare(reference, shard, torch.randn(8192, 5))


def test_ddp_passes_with_a_mean_loss_and_is_told_so_with_a_sum():
    class MeanLoss(WithLoss):
        def forward(self, x, labels):
            return super().forward(x, labels) / len(x)

    ddp, options = nn.parallel.DistributedDataParallel, {"input": Shard(0), "world_sizes": (2, 3)}
    assert mplearn.compare(MeanLoss(), ddp, (X, LABELS), output=Partial("avg"), **options)
    report = mplearn.compare(mlp(), ddp, X, output=Shard(0), **options)
    assert_lead(report, "scaled_gradient", "mean_instead_of_sum", 'Partial("avg")')


def test_a_mistake_in_training_mode_shows():
    def shard(full):
        full.register_forward_hook(lambda module, inputs, y: 2 * y if module.training else y)
        return full

    assert not mplearn.compare(mlp(), shard, X)
    assert mplearn.compare(mlp().eval(), shard, X)


def test_a_reference_that_is_always_random_is_refused():
    class Noisy(nn.Module):
        def forward(self, x):
            return F.dropout(x)

    with pytest.raises(mplearn.UsageError, match="even in eval mode"):
        mplearn.compare(Noisy(), lambda full: full, X)


@pytest.mark.parametrize("hide", [lambda full: lambda: full, lambda full: full.state_dict])
def test_memory_behind_a_closure_or_a_method_counts(hide):
    def shard(full):
        module = ParallelMLP.from_sequential(full)
        module.hidden = hide(full)
        return module

    honest, hiding = (
        mplearn.compare(mlp(), s, X, [2]).cases[0] for s in (ParallelMLP.from_sequential, shard)
    )
    assert hiding.parameter_bytes[0] - honest.parameter_bytes[0] == (6 * 11 + 12 * 7) * 8
