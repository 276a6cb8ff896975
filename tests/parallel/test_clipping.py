import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import mplearn
from mplearn.models import GPT, parallelize
from mplearn.parallel import ParallelMLP, clip_grad_norm_, take_shard
from mplearn.parallel.modules import ParallelModule, ShardSpec
from mplearn.parallel.pipeline import Pipeline, build_schedule
from mplearn.parallel.shards import shard_range
from tests.models.support import batch, randomised, small
from tests.parallel.oracle import run_in_group
from tests.parallel.pipeline_models import (
    assert_same_gradients,
    assert_step_matches,
    language_model,
    pipeline_of,
)
from tests.support import assert_same


def clipped_steps_equal_one_devices(group, rank, n, device):
    full = randomised(GPT(small(n)), device)
    share = parallelize(full, group)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in (full, share)]
    for limit in (0.1, 0.1, 1e6):
        tokens, targets = batch(small(n), device)
        for model in (full, share):
            model.zero_grad()
            model(tokens, targets).backward()
        norm = nn.utils.clip_grad_norm_(full.parameters(), limit)
        assert 0.1 < norm < 1e6
        assert_same(clip_grad_norm_(share, limit, group), norm)
        for optimizer in optimizers:
            optimizer.step()
    assert_same(share.state_dict(), parallelize(full, group).state_dict())


def test_equals_one_device(in_each_group):
    in_each_group(clipped_steps_equal_one_devices)


def test_shards_of_ones_own_are_counted_when_listed():
    def check(group, rank, n, device):
        layer = nn.Linear(2, 2, device=device)
        layer.weight.grad, layer.bias.grad = (torch.ones_like(p) for p in layer.parameters())
        norm = clip_grad_norm_(layer, 1, sharded=[layer.weight])
        assert norm.item() ** 2 == pytest.approx(4 * n + 2)

    run_in_group(check, 3, [0, 1, 2], gpus=True)


def test_a_group_that_overlaps_the_layers_own_is_refused():
    def forget():
        group, _ = dist.new_subgroups(2)
        mlp = ParallelMLP(2, [4], 2, group=group)
        clip_grad_norm_(mlp, 1.0, sharded=[mlp.layers[-1].bias])

    with pytest.raises(mplearn.RankError, match="which overlap"):
        mplearn.run(forget, 4)


class Experts(ParallelModule):
    """A parameter for each way to be sharded over two groups. All are cut from `whole`."""

    def __init__(self, whole, expert_group, tensor_group):
        super().__init__()
        self.group, self.tensor_group, self.sizes = expert_group, tensor_group, whole["up"].shape
        for name, parameter in whole.items():
            shard = self.shard_of(name, parameter.detach())
            self.register_parameter(name, nn.Parameter(shard))
            getattr(self, name).grad = self.shard_of(name, parameter.grad)

    def cuts(self):
        experts, features = (0, self.group), (1, self.tensor_group)
        return {"up": [experts, features], "bias": [experts], "shared": [features]}

    def shard_of(self, name, whole):
        for dim, group in self.cuts().get(name, []):
            whole = take_shard(whole, dim, group)
        return whole.clone()

    def shard_specs(self):
        return {
            name: tuple(ShardSpec(d, (shard_range(self.sizes[d], g),), g) for d, g in cuts)
            for name, cuts in self.cuts().items()
        }


def with_random_gradients(module):
    for parameter in module.parameters():
        parameter.grad = torch.randn(parameter.shape).to(parameter)
    return module


def whole_experts(device, experts):
    shapes = {"up": (experts, 5, 4), "bias": (experts, 4), "shared": (4, 5), "router": (4, experts)}
    whole = nn.ParameterDict({name: torch.zeros(shape) for name, shape in shapes.items()})
    return with_random_gradients(whole.to(device))


def axes(*sizes):
    """This rank's group along each axis of a mesh."""
    mesh = torch.arange(dist.get_world_size()).view(sizes)
    rows = [mesh.movedim(axis, -1).reshape(-1, size) for axis, size in enumerate(sizes)]
    return [dist.new_subgroups_by_enumeration(each.tolist())[0] for each in rows]


def assert_clipped_alike(layer, whole):
    for name, parameter in layer.named_parameters():
        assert_same(parameter.grad, layer.shard_of(name, whole[name].grad))


def test_a_parameter_that_is_sharded_over_two_groups(on_backend):
    def check(group, rank, n, device):
        groups = axes(3, 2)
        for experts in 7, 2:  # with 2, one rank has none
            whole = whole_experts(device, experts)
            layer = Experts(whole, *groups)
            assert_same(clip_grad_norm_(layer, 1), nn.utils.clip_grad_norm_(whole.values(), 1))
            assert_clipped_alike(layer, whole)
        assert copy.deepcopy(layer).tensor_group is groups[1]

    run_in_group(check, 6, list(range(6)), **on_backend(6))


@pytest.mark.parametrize("gpus", [False, True])
def test_a_pipeline_whose_stages_are_sharded_in_different_ways(gpus):
    def check(group, rank, n, device):
        stages, *groups = axes(3, 2, 2)
        whole, dense = whole_experts(device, 3), with_random_gradients(nn.Linear(4, 4).to(device))
        stage = dist.get_rank(stages)
        mine = [Experts(whole, *groups), nn.GELU(), copy.deepcopy(dense)][stage]
        for parameter, original in zip(mine.parameters(), dense.parameters()) if stage else ():
            parameter.grad = original.grad.clone()
        pipeline = Pipeline(mine, build_schedule("1f1b", 3, 3), stages, device=device)
        norm = nn.utils.clip_grad_norm_([*whole.values(), *dense.parameters()], 1)
        assert_same(clip_grad_norm_(pipeline, 1), norm)
        if stage == 0:
            assert_clipped_alike(mine, whole)
        elif stage == 2:
            assert_same(mine.weight.grad, dense.weight.grad)

    run_in_group(check, 12, list(range(12)), gpus=gpus)


def test_a_weight_that_two_stages_share_counts_once(on_backend):
    def check(group, rank, n, device):
        model = language_model(n, device)
        pipeline = pipeline_of(model, build_schedule("1f1b", n, 4), group)
        assert_step_matches(pipeline, model, 4, 5, device)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        assert norm > 0.1
        assert_same(clip_grad_norm_(pipeline, 0.1), norm)
        assert_same_gradients(pipeline, model)

    run_in_group(check, 4, [1, 2, 3], **on_backend(4))


def test_a_rank_that_lists_no_shards_still_joins_the_named_group():
    def check(group, rank, n, device):
        tensor, other = axes(2, 2)
        mlp = ParallelMLP(1, [2], 1, bias=False, group=tensor)
        model = nn.ModuleList([mlp, *[nn.Linear(1, 1, bias=False)] * dist.get_rank(other)])
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        norm = clip_grad_norm_(model, 1, other, sharded=model[1:].parameters())
        assert norm.item() ** 2 == pytest.approx(4 + 1)

    run_in_group(check, 4, [0, 1, 2, 3])
