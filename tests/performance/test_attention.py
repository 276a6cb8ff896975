"""Attention is metered as a fused kernel on every path, and still computes the same."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mplearn
from tests.support import assert_same

BATCH, HEADS, TOKENS, WIDTH = 2, 4, 64, 8
TENSOR_BYTES = 4 * BATCH * HEADS * TOKENS * WIDTH
SCORE_BYTES = 4 * BATCH * HEADS * TOKENS * TOKENS
FLOPS = 4 * BATCH * HEADS * TOKENS * TOKENS * WIDTH


def usage_of(fn, *args):
    return mplearn.run(fn, 1, args, measure=True).usage[0]


def inputs(device="cpu", dtype=torch.float32, key_heads=HEADS):
    return [
        torch.randn(BATCH, heads, TOKENS, WIDTH, device=device, dtype=dtype, requires_grad=True)
        for heads in (HEADS, key_heads, key_heads)
    ]


def attend(device, dropout, causal):
    F.scaled_dot_product_attention(*inputs(device), None, dropout, causal).sum().backward()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_no_path_stores_the_scores(device, dropout, causal):
    used = usage_of(attend, device, dropout, causal)
    assert used.forward_flops == (FLOPS // 2 if causal else FLOPS)
    assert used.backward_flops == 2.5 * used.forward_flops
    assert used.saved_bytes == 4 * TENSOR_BYTES + TENSOR_BYTES // WIDTH
    assert used.peak_bytes == used.saved_bytes + 3 * TENSOR_BYTES + 8  # gradients, and the loss


def test_asking_for_the_unfused_kernel_counts_the_scores():
    def unfused():
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            attend("cpu", 0.0, False)

    used = usage_of(unfused)
    assert (used.forward_flops, used.backward_flops) == (FLOPS, 2 * FLOPS)
    assert used.saved_bytes > SCORE_BYTES


@pytest.mark.parametrize("causal", [False, True])
def test_the_cpu_kernel_counts_when_called_by_name(causal):
    def by_name():
        kernel = torch._scaled_dot_product_flash_attention_for_cpu
        kernel(*inputs(), is_causal=causal)[0].sum().backward()

    direct, usual = usage_of(by_name), usage_of(attend, "cpu", 0.0, causal)
    assert repr(direct) == repr(usual)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_torchs_encoder_layer_counts_in_evaluation(device, mode):
    def evaluate():
        layer = nn.TransformerEncoderLayer(32, 4, 128, batch_first=True, device=device).eval()
        with mode():
            layer(torch.ones(1, 256, 32, device=device))

    used = usage_of(evaluate)
    assert used.flops == 24 * 256 * 32**2 + 4 * 256**2 * 32
    assert used.peak_bytes < 4 * 4 * 256**2  # less than the scores


def test_a_transformer_layer_measures_the_same_on_meta():
    def step(device):
        layer = nn.TransformerEncoderLayer(32, 4, 128, batch_first=True, device=device)
        layer(torch.ones(2, 16, 32, device=device)).sum().backward()

    on_cpu, on_meta = usage_of(step, "cpu"), usage_of(step, "meta")
    assert (on_cpu.flops, on_cpu.saved_bytes) == (on_meta.flops, on_meta.saved_bytes)
    assert on_cpu.peak_bytes == on_meta.peak_bytes


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("mask", [None, "boolean", "learned"])
@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_values_gradients_and_random_numbers_are_unchanged(dropout, mask, recompute):
    def step():
        leaves = inputs(dtype=torch.float64, key_heads=2)
        bias = torch.randn(TOKENS, TOKENS, dtype=torch.float64, requires_grad=True)

        def attention(*qkv):
            chosen = {None: None, "boolean": bias > -1, "learned": bias}[mask]
            return F.scaled_dot_product_attention(*qkv, chosen, dropout, scale=0.3, enable_gqa=True)

        out = (
            checkpoint(attention, *leaves, use_reentrant=False) if recompute else attention(*leaves)
        )
        out.sin().sum().backward()
        return out.detach(), [x.grad for x in [*leaves, bias]], torch.rand(2)

    assert_same(mplearn.run(step, 1, measure=True).results, mplearn.run(step, 1).results)


def test_a_wrong_shape_is_refused_on_meta_too():
    def mismatched():
        query, key, value = inputs("meta")
        F.scaled_dot_product_attention(query, key[..., :3], value)

    with pytest.raises(mplearn.RankError):
        usage_of(mismatched)
