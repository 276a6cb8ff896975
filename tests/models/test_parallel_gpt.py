"""The GPT and its parts, under tensor, sequence and context parallelism, against one device."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import mplearn
from mplearn.models import GPT, GatedMLP, Transformer, TransformerLayer, build_gpt, parallelize
from mplearn.models.encoder import EncoderLayer
from mplearn.models.parts import recompute_attention
from mplearn.models.transformer import MLP
from mplearn.parallel.sequence import sequence_indices
from tests.models.support import (
    LargestTensor,
    assert_same_gradients,
    batch,
    is_sim,
    llama,
    packed,
    randomised,
    small,
)
from tests.parallel.oracle import GROUPS, loss, run_in_group
from tests.support import assert_same


def check_gpt(config, device, shard, own_logits, is_packed=False, recompute=None, build=GPT):
    full = randomised(build(config), device)
    tokens, targets = batch(config, device)
    mask, positions = packed(tokens) if is_packed else (None, None)
    share = shard(full)
    share.transformer.recompute = recompute == "full"
    if recompute == "selective":
        recompute_attention(share)
    for _ in range(2):  # gradients accumulate
        losses = [model(tokens, targets, mask, positions) for model in (full, share)]
        for value in losses:
            value.backward()
    assert_same(losses[1], losses[0])
    assert_same(
        share(tokens, None, mask, positions), own_logits(full(tokens, None, mask, positions))
    )
    assert_same_gradients(share, full, shard)


def check_stack(config, device, shard, own_tokens):
    full = randomised(Transformer(config), device)
    x = torch.randn(2, 11, config.hidden).to(device).requires_grad_()
    share, mine = shard(full), own_tokens(x).detach().requires_grad_()
    y, output = full(x), share(mine)
    loss(y).backward()
    loss(output).backward()
    assert_same((output, mine.grad), (own_tokens(y), own_tokens(x.grad)))
    assert_same_gradients(share, full, shard)


def tensor_parallel(group, rank, n, device):
    def own_logits(logits):
        return logits.tensor_split(n, -1)[rank]

    for sequence_parallel in (False, True):
        shard = partial(parallelize, tensor=group, sequence_parallel=sequence_parallel)
        check_gpt(small(n), device, shard, own_logits)
        config, known = small(n, key_heads=n, tied=False), partial(shard, length=11)
        check_gpt(config, device, known, own_logits, is_packed=True, recompute="full")
        how = "selective" if sequence_parallel else None
        config = llama(n, layers=1, tied=sequence_parallel)
        check_gpt(config, device, shard, own_logits, is_packed=sequence_parallel, recompute=how)
    check_stack(small(n), device, partial(parallelize, tensor=group), lambda x: x)
    check_stack(small(n), device, shard, lambda x: x.tensor_split(n, 1)[rank])


def context_parallel(group, rank, n, device):
    for method, zigzag in [("ring", True), ("ring", False), ("ulysses", False)]:
        options = {"context_method": method, "zigzag": zigzag}
        shard = partial(parallelize, context=group or dist.group.WORLD, **options)

        def own(x, zigzag=zigzag):
            return x[:, sequence_indices(11, rank, n, zigzag)]

        check_gpt(small(n, key_heads=n, layers=1), device, shard, own, is_packed=not zigzag)
        how = "selective" if method == "ulysses" else None
        check_gpt(llama(n, layers=1), device, shard, own, is_packed=zigzag, recompute=how)
    check_stack(llama(n), device, partial(shard, length=11), own)


def each_method(*place):
    tensor_parallel(*place)
    context_parallel(*place)


@pytest.mark.full_on("sim")
def test_equals_one_device(on_backend):
    run_in_group(each_method, *GROUPS[-1], **on_backend(4))


def test_on_one_rank():
    run_in_group(each_method, 1, [0])


@pytest.mark.full_on("sim", "gloo")
def test_on_two_ranks_and_under_the_device_check(on_backend):
    options = on_backend(2)
    run_in_group(each_method, 2, [0, 1], **options | ({"gpus": True} if is_sim(options) else {}))


@pytest.mark.full_on("gloo")
def test_tensor_sequence_and_context_together(on_backend):
    def check(_group, rank, n, device):
        mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("cp", "tp"))
        groups = {"tensor": mesh.get_group("tp"), "context": mesh.get_group("cp")}

        def own(logits):
            return logits[:, sequence_indices(11, rank // 2, 2, True)].tensor_split(2, -1)[rank % 2]

        for method, length in [("ring", 11), ("ulysses", None)]:
            options = {"context_method": method, "zigzag": True, "length": length}
            shard = partial(parallelize, sequence_parallel=True, **groups, **options)
            check_gpt(small(2, layers=1), device, shard, own, is_packed=True, recompute="full")
            check_gpt(
                llama(4, layers=1), device, shard, own, is_packed=not length, recompute="full"
            )

    run_in_group(check, 4, [0, 1, 2, 3], **on_backend(4))


def rearranged(config):
    """A GPT with the known parts in other places, some of them in two."""
    gpt, h = GPT(config), config.hidden
    first, second = gpt.transformer.layers[0], EncoderLayer(config)
    gpt.transformer.layers = nn.ModuleList([first, second])
    gpt.embedding.dropout = nn.Sequential(nn.RMSNorm(h), nn.Dropout(0.0))
    gpt.norm, first.attention_norm = nn.RMSNorm(h), nn.RMSNorm(h, elementwise_affine=False)
    first.mlp = nn.Sequential(GatedMLP(h, 7), nn.RMSNorm(h))
    second.mlp, second.mlp_dropout = GatedMLP(h, 5, bias=False), nn.Identity()
    second.attention_norm = second.mlp_norm
    second.attention.qkv.weight = first.attention.qkv.weight
    return gpt


def test_known_parts_are_right_wherever_they_are():
    def check(group, rank, n, device):
        for options in {}, {"sequence_parallel": True}:
            shard = partial(parallelize, tensor=group, **options)
            check_gpt(
                small(n), device, shard, lambda y: y.tensor_split(n, -1)[rank], build=rearranged
            )
        shard = partial(parallelize, context=group)
        check_gpt(small(n), device, shard, lambda y: y.tensor_split(n, 1)[rank], build=rearranged)
        assert len(parallelize(GatedMLP(4, 7), group).gate.weight) == [3, 2, 2][rank]

    run_in_group(check, *GROUPS[-1])


class ScaledMLP(MLP):
    def forward(self, x):
        return 2 * super().forward(x)


def test_an_unknown_part_is_refused_by_its_name():
    layer = "transformer.layers.1"
    changes = {
        f"{layer}.mlp_norm": (nn.BatchNorm1d(8), "it is a BatchNorm1d"),
        f"{layer}.mlp": (ScaledMLP(8, 4), "this ScaledMLP has its own forward"),
        f"{layer}.mlp.up": (nn.Sequential(nn.Linear(8, 13)), "it is a Sequential, where a Linear"),
        f"{layer}.mlp.gain": (nn.Parameter(torch.ones(8)), "a plain MLP has no such part"),
        f"{layer}.attention.query_norm": (nn.RMSNorm(2), "a plain SelfAttention has no such"),
        f"{layer}.attention.attend": (print, "it is not mplearn's own"),
        f"{layer}.attention.out.scale": (nn.Parameter(torch.ones(8)), "a plain Linear has no"),
        "loss": (nn.CrossEntropyLoss(), "it is a CrossEntropyLoss"),
    }

    def attempt():
        world = dist.group.WORLD
        for name, (part, why) in changes.items():
            gpt, (owner, _, slot) = GPT(small(2)), name.rpartition(".")
            setattr(gpt.get_submodule(owner), slot, part)
            for options in {}, {"sequence_parallel": True}, {"context": world}:
                with pytest.raises(ValueError, match=f"shard {name}: {why}.*version of your own"):
                    parallelize(gpt, **options)
        mlp = MLP(4, 4)
        mlp.down.weight = mlp.up.weight
        with pytest.raises(ValueError, match=r"down\.weight: it is tied to up\.weight"):
            parallelize(mlp)
        with pytest.raises(ValueError, match="normalises over several tokens"):
            parallelize(nn.LayerNorm([11, 8]), context=world)

    mplearn.run(attempt, 2)


def test_compare_agrees():
    tokens, targets = batch(small(6))
    assert mplearn.compare(GPT(small(6, dropout=0.1)), parallelize, (tokens, targets))


@pytest.mark.full_on("sim", "gloo")
def test_in_lower_precision(on_backend):
    def check(group, rank, n, device):
        check_in(torch.float32, 1e-5, group, n, device)
        check_in(torch.bfloat16, 0.05, group, n, device)

    def check_in(dtype, tolerance, group, n, device):
        config = small(n, hidden=24)
        tokens, targets = batch(config, device)
        full = build_gpt(config, device=device)
        full(tokens, targets).backward()
        exact = full.embedding.position.weight.grad
        for sequence_parallel in (False, True):
            for autocast in {False, dtype == torch.bfloat16}:
                shard = partial(parallelize, tensor=group, sequence_parallel=sequence_parallel)
                stored = torch.float32 if autocast else dtype
                share = build_gpt(config, shard, device=device, dtype=stored)
                with torch.autocast(device.type, torch.bfloat16, autocast):
                    assert share(tokens).dtype == dtype
                    value = share(tokens, targets)
                value.backward()
                assert value.dtype == torch.float32
                assert {p.grad.dtype for p in share.parameters()} == {stored}
                assert abs(value - full(tokens, targets)) < tolerance
                error = share.embedding.position.weight.grad - exact
                assert error.norm() < tolerance * exact.norm()

    run_in_group(check, 3, [0, 1, 2], **on_backend(3))


def test_a_llama_in_bfloat16_tells_late_positions_apart():
    model, tokens = randomised(GPT(llama())), batch(llama())[0]
    exact = model(tokens)
    late = model.bfloat16()(tokens, positions=torch.arange(5000, 5011))
    assert (late - exact).norm() < 0.05 * exact.norm()


def test_a_seed_gives_one_model_on_any_ranks():
    def check(group, rank, n, device):
        config = small(n, vocab=20_011, key_heads=n)  # several blocks of random numbers
        shard = partial(parallelize, tensor=group)
        share = build_gpt(config, shard, seed=5)
        assert_same(share.state_dict(), shard(build_gpt(config, seed=5)).state_dict())
        assert share.head.weight is share.embedding.token.weight
        assert not share.head.weight.equal(build_gpt(config, shard, seed=6).head.weight)
        assert_same(copy.deepcopy(share).state_dict(), share.state_dict())

    run_in_group(check, *GROUPS[-1])


def test_no_rank_makes_a_tensor_larger_than_its_share_while_building():
    def build():
        with LargestTensor() as largest:
            model = build_gpt(small(4, vocab=16_384, hidden=128), parallelize)
        return largest.elements, model.head.weight.numel()

    assert mplearn.run(build, 4).results == [(4096 * 128,) * 2] * 4


@pytest.mark.parametrize(
    ("attempt", "phrase"),
    [
        (lambda: parallelize(GPT(small(2))), "4 heads cannot be split evenly over 3 ranks"),
        (lambda: parallelize(GPT(small(3, key_heads=2))), "2 KV heads .* Use one of: 1, 2"),
        (lambda: parallelize(GPT(small(3, vocab=2))), "vocabulary of 2 cannot be split"),
        (lambda: parallelize(torch.nn.Linear(2, 2)), "not a Linear"),
        (lambda: parallelize(parallelize(TransformerLayer(small(3)))), "parallel already"),
        (lambda: parallelize(GPT(small(3)), context_method="star"), '"ring" or "ulysses"'),
        (lambda: parallelize(GPT(small(3)), zigzag=True), "Pass context="),
        (lambda: build_gpt(small(3), lambda whole: None), "shard must return"),
    ],
)
def test_refusals(attempt, phrase):
    with pytest.raises(mplearn.RankError, match=phrase.replace(" ", r"\s+")):
        mplearn.run(attempt, 3)
