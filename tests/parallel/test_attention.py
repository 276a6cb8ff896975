import pytest
import torch
from torch import nn

import mplearn
from mplearn.models import SelfAttention
from mplearn.parallel import (
    ColumnParallelLinear,
    ParallelSelfAttention,
    RowParallelLinear,
    SequenceParallelNorm,
)
from mplearn.parallel.self_attention import fusable_kv
from tests.parallel.oracle import loss, run_in_group
from tests.support import assert_same


def check_attention(heads_a_key, keys_a_rank, length, causal=True, bias=True, split_tokens=False):
    def check(group, rank, n, device):
        key_heads = keys_a_rank * n
        hidden = 3 * heads_a_key * key_heads
        sizes, options = (hidden, hidden // 3, key_heads), {"causal": causal, "bias": bias}

        def own_heads(fused):
            parts = fused.split([hidden, 3 * key_heads, 3 * key_heads])
            return torch.cat([part.chunk(n)[rank] for part in parts])

        def own_tokens(x):
            return x.tensor_split(n, 1)[rank] if split_tokens else x

        torch.manual_seed(2)
        full = SelfAttention(*sizes, **options).to(device)
        torch.manual_seed(2)
        fresh = ParallelSelfAttention(*sizes, group=group, **options).to(device)
        shard = ParallelSelfAttention.from_attention(full, group, sequence_parallel=split_tokens)
        assert_same(fresh.state_dict(), shard.state_dict())
        assert_same(shard.qkv.to_linear().state_dict(), full.qkv.state_dict())

        x = torch.randn(2, length, hidden).to(device).requires_grad_()
        mask = ((torch.rand(2, 1, length, length) < 0.7) | torch.eye(length).bool()).to(device)
        mine = own_tokens(x).detach().requires_grad_()
        y, output = full(x, mask), shard(mine, mask)
        loss(y).backward()
        loss(output).backward()
        assert_same((output, mine.grad), (own_tokens(y), own_tokens(x.grad)))
        assert_same(shard.qkv.weight.grad, own_heads(full.qkv.weight.grad))
        assert_same(shard.out.weight.grad, full.out.weight.grad.chunk(n, 1)[rank])
        if bias:
            assert_same(shard.qkv.bias.grad, own_heads(full.qkv.bias.grad))
            assert_same(shard.out.bias.grad, full.out.bias.grad)

    return check


def check_norms(group, rank, n, device):
    norms = nn.LayerNorm(5), nn.LayerNorm(5, bias=False), nn.RMSNorm(5)
    for full in (*norms, nn.LayerNorm(5, elementwise_affine=False)):
        for parameter in full.to(device).parameters():
            nn.init.normal_(parameter)
        x = torch.randn(2, 7, 5).to(device).requires_grad_()
        shard, mine = SequenceParallelNorm(full, group), x.tensor_split(n, 1)[rank].detach()
        y, output = full(x), shard(mine.requires_grad_())
        loss(y).backward()
        loss(output).backward()
        assert_same([output, mine.grad], [t.tensor_split(n, 1)[rank] for t in (y, x.grad)])
        assert_same([p.grad for p in shard.parameters()], [p.grad for p in full.parameters()])


def everything(*place):
    check_attention(1, 2, 5)(*place)
    check_attention(3, 1, 5, causal=False, bias=False)(*place)
    check_attention(2, 1, 7, split_tokens=True)(*place)
    check_norms(*place)


def test_equals_one_device(in_each_group):
    in_each_group(everything)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_postponed_or_frozen_weight_leaves_the_other_gradients_right(sequence_parallel):
    def check(group, rank, n, device):
        full, x = nn.Linear(4, 7), torch.randn(5, 4, requires_grad=True)
        loss(full(x)).backward()
        layer = ColumnParallelLinear.from_linear(full, sequence_parallel=sequence_parallel)
        tokens = (lambda t: t.tensor_split(n)[rank]) if sequence_parallel else (lambda t: t)
        layer.postponed, mine = [], tokens(x).detach().requires_grad_()
        loss(layer(mine)).backward()
        assert layer.weight.grad is None
        layer.postponed.pop()()
        assert_same(layer.weight.grad, full.weight.grad.tensor_split(n)[rank])
        layer.requires_grad_(False)
        loss(layer(mine)).backward()
        assert layer.postponed == []
        assert_same(mine.grad, 2 * tokens(x.grad))

    run_in_group(check, 3, [0, 1, 2])


@pytest.mark.parametrize(
    ("attempt", "phrase"),
    [
        (lambda: ColumnParallelLinear(4, 9, sections=[4, 4]), "must add up to out_features=9"),
        (lambda: ColumnParallelLinear(4, 9, sections=[8, 1]), r"cannot split sections=\[8, 1\]"),
        (lambda: ColumnParallelLinear(4, 8, sections=[4, 4], gather_output=True), "no sections"),
        (lambda: ParallelSelfAttention(9, 3), "3 heads cannot be split evenly over 2 ranks"),
        (lambda: ParallelSelfAttention.from_attention(nn.Linear(2, 2)), "not a Linear"),
        (lambda: SequenceParallelNorm(nn.LayerNorm([2, 3])), "over the last dimension"),
    ],
)
def test_refusals(attempt, phrase):
    with pytest.raises(mplearn.RankError, match=phrase.replace(" ", r"\s+")):
        mplearn.run(attempt, 2)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_layers_output_can_be_changed_in_place(sequence_parallel):
    def check(group, rank, n, device):
        x, gradients = torch.randn(1, 4, 6, requires_grad=True), []
        up = ColumnParallelLinear(6, 8, sequence_parallel=sequence_parallel)
        down = RowParallelLinear(8, 6, bias=False, sequence_parallel=sequence_parallel)
        down.postponed = []
        for relu in (torch.relu, torch.relu_):
            gradients += torch.autograd.grad(loss(relu(down(relu(up(x))))), x)
        assert_same(*gradients)

    run_in_group(check, 2, [0, 1])


@pytest.mark.parametrize(
    ("dtype", "masked", "capability", "kv_heads"),
    [
        (torch.bfloat16, False, (8, 0), 2),
        (torch.bfloat16, True, (8, 0), 4),
        (torch.float32, False, (8, 0), 4),
        (torch.float16, False, (7, 5), 4),
    ],
)
def test_a_gpu_shares_kv_heads_only_where_flash_attention_runs(
    dtype, masked, capability, kv_heads, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    q, k, v = (torch.randn(1, heads, 3, 8, dtype=dtype) for heads in (4, 2, 2))
    keys, values = fusable_kv(q, k, v, torch.ones(3, 3, dtype=torch.bool) if masked else None)
    assert keys.size(1) == values.size(1) == kv_heads
    assert torch.equal(keys[:, kv_heads // 2 - 1], k[:, 0]) and torch.equal(values[:, -1], v[:, 1])
