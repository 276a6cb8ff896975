import ast
import collections
import copy
import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import mplearn
from mplearn.models import Conv1D
from mplearn.parallel import ColumnParallelLinear, ParallelMLP, RowParallelLinear
from tests.parallel.oracle import loss, run_in_group
from tests.support import ROOT, assert_same


def assert_gradients_match(shard, weight_gradient, bias_gradient, rank, n):
    assert_same(shard.weight.grad, weight_gradient.tensor_split(n, shard.shard_dim)[rank])
    if bias_gradient is None:
        assert shard.bias is None
    elif isinstance(shard, ColumnParallelLinear):
        assert_same(shard.bias.grad, bias_gradient.tensor_split(n)[rank])
    else:
        assert_same(shard.bias.grad, bias_gradient)


def check_linear_layers(inputs, outputs):
    def check(group, rank, n, device):
        def piece(x):
            return x.tensor_split(n, -1)[rank]

        def whole(x):
            return x

        conv = Conv1D(outputs, inputs)
        nn.init.normal_(conv.bias)
        for full in (nn.Linear(inputs, outputs), nn.Linear(inputs, outputs, bias=False), conv):
            x = torch.randn(2, 3, inputs).to(device).requires_grad_()
            y = full.to(device)(x)
            loss(y).backward()
            for kind, options, takes, gives in [
                (ColumnParallelLinear, {}, whole, piece),
                (ColumnParallelLinear, {"gather_output": True}, whole, whole),
                (ColumnParallelLinear, {"overlap": False}, whole, piece),
                (RowParallelLinear, {}, piece, whole),
                (RowParallelLinear, {"input_is_parallel": False}, whole, whole),
            ]:
                build = kind.from_conv1d if full is conv else kind.from_linear
                shard, mine = (
                    build(full, group=group, **options),
                    takes(x).detach().requires_grad_(),
                )
                output = shard(mine)
                loss(output).backward()
                assert_same((output, mine.grad), (gives(y), takes(x.grad)))
                weight_gradient = full.weight.grad.T if full is conv else full.weight.grad
                bias_gradient = None if full.bias is None else full.bias.grad
                assert_gradients_match(shard, weight_gradient, bias_gradient, rank, n)
                assert shard.weight.untyped_storage().nbytes() == shard.weight.nbytes
                back = (
                    shard.to_conv1d_state_dict() if full is conv else shard.to_linear().state_dict()
                )
                assert_same(dict(back), dict(full.state_dict()))

    return check


def check_mlp(sizes, bias=True):
    def check(group, rank, n, device):
        torch.manual_seed(1)
        layers = [
            part
            for i, o in itertools.pairwise(sizes)
            for part in (nn.Linear(i, o, bias), nn.GELU())
        ]
        full = nn.Sequential(*layers[:-1]).to(device)
        torch.manual_seed(1)
        drawn = ParallelMLP(sizes[0], sizes[1:-1], sizes[-1], bias=bias, group=group).to(device)
        x = torch.randn(3, sizes[0]).to(device).requires_grad_()
        y = full(x)
        loss(y).backward()
        for mlp in (drawn, ParallelMLP.from_sequential(full, group)):
            mine = x.detach().requires_grad_()
            output = mlp(mine)
            loss(output).backward()
            assert_same((output, mine.grad), (y, x.grad))
            for shard, linear in zip(mlp.layers[::2], full[::2], strict=True):
                bias_gradient = linear.bias.grad if bias else None
                assert_gradients_match(shard, linear.weight.grad, bias_gradient, rank, n)
            assert_same(mlp.to_sequential().state_dict(), full.state_dict())

    return check


def test_linear_layers_equal_one_device(in_each_group):
    in_each_group(check_linear_layers(7, 10))


def test_mlp_equals_one_device_from_the_same_seed(in_each_group):
    def check(*place):
        for sizes in [5, 11, 3], [5, 9, 6, 10], [5, 9, 2, 7, 6, 1]:
            check_mlp(sizes)(*place)

    in_each_group(check)


@pytest.mark.parametrize("check", [check_linear_layers(7, 10), check_mlp([5, 9, 6, 10])])
def test_every_tensor_takes_its_neighbours_device(check):
    run_in_group(check, 4, [1, 2, 3], gpus=True)


def test_a_pair_of_layers_costs_one_all_reduce_each_way():
    def step():
        ParallelMLP(4, [8, 4, 8], 4)(torch.ones(2, 4, requires_grad=True)).sum().backward()

    calls = [(event.phase, event.kind, event.shape) for event in mplearn.run(step, 2).trace[0]]
    assert calls == [(phase, "all_reduce", (2, 4)) for phase in ["forward"] * 2 + ["backward"] * 2]


def test_a_column_layers_all_reduce_overlaps_unless_it_is_told_not_to():
    def step(**options):
        ColumnParallelLinear(4, 8, **options)(torch.ones(4, requires_grad=True)).sum().backward()

    trace = mplearn.run(lambda: (step(), step(overlap=False)), 2).trace
    assert [event.blocking for event in trace[0]] == [False, True]


def test_a_generator_decides_the_weights_on_any_number_of_ranks():
    def build():
        mlp = ParallelMLP(5, [7], 3, generator=torch.Generator().manual_seed(3))
        return mlp.to_sequential().state_dict()

    (expected,) = mplearn.run(build, 1).results
    for state in mplearn.run(build, 3).results:
        assert_same(state, expected)


def test_copies_names_and_a_new_dtype():
    def program():
        group, gelu = dist.new_group(), nn.GELU()
        layers = {"up": nn.Linear(4, 6), "a": gelu, "down": nn.Linear(6, 4), "b": gelu}
        full = nn.Sequential(collections.OrderedDict(layers))
        mlp = ParallelMLP.from_sequential(full, group)
        twin = copy.deepcopy(mlp)
        assert twin.layers.up.group is group and twin.layers.up.weight is not mlp.layers.up.weight
        full.load_state_dict(twin.to_sequential().state_dict())
        return len(twin.layers), RowParallelLinear.from_linear(full.up, dtype=torch.half).bias.dtype

    assert mplearn.run(program, 2).results == [(4, torch.half)] * 2


def test_sharding_keeps_dtype_and_freezing_and_draws_no_random_numbers():
    def program():
        full = nn.Linear(4, 4, dtype=torch.bfloat16)
        full.bias.requires_grad_(False)
        state = torch.get_rng_state()
        back = ColumnParallelLinear.from_linear(full).to_linear()
        flags = back.weight.requires_grad, back.bias.requires_grad
        return back.weight.dtype, flags, torch.get_rng_state().equal(state)

    assert mplearn.run(program, 2).results[1] == (torch.bfloat16, (True, False), True)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: ColumnParallelLinear(8, 3), "out_features=3 over 4 ranks"),
        (lambda: RowParallelLinear(2, 8), "in_features=2 over 4 ranks"),
        (lambda: ParallelMLP(8, [8, 8, 3], 8), r"hidden_sizes\[2\]=3 over 4 ranks"),
        (lambda: RowParallelLinear(8, 8)(torch.ones(8)), "input_is_parallel=True"),
        (lambda: ColumnParallelLinear.from_linear(Conv1D(8, 8)), "Use from_conv1d"),
        (lambda: ColumnParallelLinear.from_conv1d(nn.Linear(8, 8)), "use from_linear"),
        (lambda: ParallelMLP.from_sequential(nn.Sequential(nn.LayerNorm(8))), "is a LayerNorm"),
        (
            lambda: ParallelMLP.from_sequential(nn.Sequential(*[nn.Linear(8, 8)] * 2)),
            "share a weight",
        ),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(build, words):
    with pytest.raises(mplearn.RankError, match=f"ValueError: .*{words}"):
        mplearn.run(build, 4)


def test_the_package_needs_only_torch():
    for path in ROOT.glob("src/mplearn/parallel/**/*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = [n.module for n in nodes if isinstance(n, ast.ImportFrom) and n.level == 0]
        names += [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
        assert {name.split(".")[0] for name in names} <= {"torch", *sys.stdlib_module_names}, path
