"""The GPT in stages, alone and with every other kind of parallelism, against one device."""

import pytest
from torch.distributed.device_mesh import init_device_mesh

import mplearn
from mplearn.models import GPT, PipelinedGPT, build_gpt, parallelize
from mplearn.parallel.pipeline import build_schedule
from tests.models.support import assert_same_gradients, batch, llama, packed, randomised, small
from tests.parallel.oracle import GROUPS, run_in_group
from tests.support import assert_same


def check_step(config, shard, device, is_packed=True):
    full = randomised(GPT(config), device)
    tokens, targets = batch(config, device, size=5)
    mask, positions = packed(tokens) if is_packed else (None, None)
    share = shard(full)
    expected = full(tokens, targets, mask, positions)
    expected.backward()
    assert_same(share.step(tokens, targets, mask=mask, positions=positions), expected)
    assert_same_gradients(share, full, shard)


def in_stages(group, rank, n, device):
    gpt, rotary = small(layers=2 * n), llama(layers=2 * n)
    for name, options, config in [
        ("1f1b", {"recompute": True}, gpt),
        ("interleaved", {}, rotary),
        ("zb-v", {}, gpt),
    ]:

        def shard(whole, name=name, options=options):
            twin = GPT(whole.config).to(device)
            twin.load_state_dict(whole.state_dict())
            return PipelinedGPT(twin, build_schedule(name, n, 3), group, **options)

        check_step(config, shard, device)


@pytest.mark.parametrize(("world_size", "members"), [GROUPS[0], GROUPS[-1]])
def test_equals_one_device(world_size, members, on_backend):
    run_in_group(in_stages, world_size, members, **on_backend(world_size))


def with_everything(_group, rank, n, device):
    pipeline, context, tensor = init_device_mesh(device.type, (2, n // 4, 2)).get_all_groups()
    for name, method, recompute, config in [
        ("zb-h1", "ring", False, small(2)),
        ("zb-v", "ulysses", True, llama(4, tied=True)),
    ]:

        def shard(whole, name=name, method=method, recompute=recompute):
            options = {"context": context, "context_method": method, "zigzag": True}
            share = parallelize(whole, tensor, sequence_parallel=True, **options)
            share.transformer.recompute = recompute
            schedule = build_schedule(name, 2, 2)
            layers = [1, 1] if name == "zb-h1" else [0, 1, 1, 0]
            return PipelinedGPT(share, schedule, pipeline, layers=layers)

        check_step(config, shard, device, is_packed=n == 8 or not config.has_rope)


@pytest.mark.full_on("gloo")
def test_with_tensor_and_sequence_parallelism(on_backend):
    run_in_group(with_everything, 4, [0, 1, 2, 3], **on_backend(4))


@pytest.mark.full  # the trainer's tests combine these too
def test_with_context_parallelism_too_under_the_device_check():
    run_in_group(with_everything, 8, list(range(8)), gpus=True)


def test_a_stage_is_built_with_its_own_layers_weights(on_backend):
    def check(group, rank, n, device):
        config, schedule = small(layers=3), build_schedule("gpipe", n, 2)
        whole = build_gpt(config, seed=4, device=device).state_dict()
        share = build_gpt(
            config, lambda gpt: PipelinedGPT(gpt, schedule, group), seed=4, device=device
        )
        mine = share.stages[str(rank)].state_dict()
        assert f"transformer.layers.{rank}.mlp.up.weight" in mine
        assert len(mine) == 12 + [2, 0, 3][rank]
        assert_same(dict(mine), {name: whole[name] for name in mine})

    run_in_group(check, *GROUPS[-1], **on_backend(4))


@pytest.mark.parametrize(("layers", "phrase"), [(None, "fewer layers"), ([1, 1, 1], "add up to 2")])
def test_refusals(layers, phrase):
    with pytest.raises(mplearn.RankError, match=phrase):
        mplearn.run(
            lambda: PipelinedGPT(GPT(small()), build_schedule("gpipe", 3, 2), layers=layers), 3
        )
