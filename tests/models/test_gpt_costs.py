"""What a layer sends and saves, against the published formulas."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import mplearn
from mplearn.models import GPTConfig, Transformer, build_gpt, parallelize
from mplearn.performance import restart_measuring

B, S, H, A, LAYERS = 2, 96, 384, 12, 2
SBH = S * B * H


def run_stack(ranks, dropout=0.1, recompute=False, fused=True, dtype=torch.bfloat16, **layout):
    def step():
        with torch.device("meta"):
            whole = Transformer(GPTConfig(hidden=H, heads=A, layers=LAYERS, dropout=dropout))
        stack = parallelize(whole.to(dtype), length=S, **layout)
        stack.recompute = recompute
        tokens = S // ranks if layout.get("sequence_parallel") else S
        x = torch.empty(B, tokens, H, device="meta", dtype=dtype, requires_grad=True)
        restart_measuring()
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION if fused else SDPBackend.MATH):
            stack(x).sum().backward()

    run = mplearn.run(step, ranks, measure=True)
    assert run.hazards == []
    return run


@pytest.mark.parametrize("t", [2, 3])
@pytest.mark.parametrize(("recompute", "all_reduces"), [(False, 4), (True, 6)])
def test_traced_bytes_equal_megatrons_formula(t, recompute, all_reduces):
    """Narayanan et al. 2021: 8bsh(t − 1)/t elements for each layer and rank."""
    trace = run_stack(t, recompute=recompute).trace
    assert [event.kind for event in trace[0]] == ["all_reduce"] * all_reduces * LAYERS
    elements = 2 * all_reduces * SBH * (t - 1) / t
    assert trace.sent_bytes() == pytest.approx([2 * elements * LAYERS] * t)


def test_sequence_parallelism_sends_the_same_and_gathers_twice_more():
    t = 3
    trace = run_stack(t, sequence_parallel=True).trace
    half = 2 * SBH * (t - 1) / t * LAYERS  # the bytes of one half of an all-reduce, in every layer
    assert trace.select(phase="forward").sent_bytes()[0] == pytest.approx(4 * half)
    backward = trace.select(phase="backward")
    assert backward.select(kind="reduce_scatter").sent_bytes()[0] == pytest.approx(2 * half)
    assert backward.select(kind="all_gather").sent_bytes()[0] == pytest.approx(4 * half)
    assert [e.shape for e in backward.select(kind="all_reduce")[0]] == [(2, H)] * 2 * LAYERS


@pytest.mark.parametrize(("t", "sequence_parallel"), [(1, False), (3, False), (3, True)])
def test_saved_activations_follow_korthikantis_formulas(t, sequence_parallel):
    """Korthikanti et al. 2022, without the 5as/h term, which fused attention does not save."""
    saved = run_stack(t, sequence_parallel=sequence_parallel).usage[0].saved_bytes / LAYERS
    split = t if sequence_parallel else 1
    published = SBH * (10 / split + 24 / t)
    wider_masks = 2 * SBH / split  # off a GPU, two dropout masks take 2 bytes an element and not 1
    statistics = 2 * 2 * 4 * S * B / split + 4 * A * S * B / t  # the norms' and the softmax's
    stacked_norms = 2 * 2 * 2 * H * sequence_parallel
    assert saved == published + wider_masks + statistics + stacked_norms


def test_full_recomputation_saves_one_input_for_each_layer():
    assert run_stack(3, recompute=True).usage[0].saved_bytes == 2 * SBH * LAYERS


def test_the_all_reduce_of_backward_runs_beside_the_weights_gradient():
    spans = run_stack(2).timeline("a100").spans[0]
    calls = [s for s in spans if s.kind == "communication" and s.phase == "backward"]
    products = [s for s in spans if s.kind == "compute" and s.name == "mm"]
    assert len(calls) == 2 * LAYERS
    assert all(any(call.start <= mm.start < call.end for mm in products) for call in calls)


def test_the_loss_sends_three_numbers_a_token_and_no_logits():
    def step():
        model = build_gpt(GPTConfig(hidden=H, layers=1), parallelize, device="meta")
        tokens = torch.zeros(B, S, dtype=torch.long, device="meta")
        model(tokens, tokens).backward()

    sizes = [event.bytes // 4 for event in mplearn.run(step, 3).trace[0]]
    assert sizes == [SBH] * 3 + [B * S, 2 * B * S] + [SBH] * 3
