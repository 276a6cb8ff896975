import pytest
import torch
import torch.distributed as dist
from torch import nn

import mplearn
from mplearn.models import GPT, parallelize
from mplearn.parallel import ParallelMLP, clip_grad_norm_
from tests.models.support import batch, randomised, small
from tests.parallel.oracle import GROUPS, run_in_group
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


@pytest.mark.parametrize(("world_size", "members"), [GROUPS[1], GROUPS[-1]])
def test_equals_one_device(world_size, members, on_backend):
    run_in_group(clipped_steps_equal_one_devices, world_size, members, **on_backend(world_size))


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
