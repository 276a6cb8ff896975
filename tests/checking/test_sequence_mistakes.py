"""Mistakes with a split sequence, and the strip that shows which tokens are wrong."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Partial, Shard

import mplearn
from mplearn.checking import Indexed
from mplearn.checking.judging.error_patterns import UNEXPLAINED
from mplearn.parallel import all_gather, gather_from_group, reduce_from_group, reduce_scatter
from mplearn.parallel import split_to_group as split
from mplearn.viz.html import report_html
from tests.checking.handwritten import Block, SplitBlock, assert_lead, randn, sum_gradients
from tests.checking.test_compare import zigzag

X = randn(2, 12, 6)
TOKENS = torch.randint(7, (2, 12), generator=torch.Generator().manual_seed(0))
LAYOUTS = {"contiguous": Shard(1), "zigzag": Indexed(1, zigzag)}


def tokens_of(rank, layout):
    return zigzag(12, rank, 3) if layout == "zigzag" else torch.arange(12).chunk(3)[rank]


class Causal(nn.Module):
    """Attention with positions. Given a layout, it gathers the other ranks' keys."""

    def __init__(self, positions=None):
        super().__init__()
        self.table, self.keys = nn.Embedding(16, 6), nn.Linear(6, 6)
        self.register_buffer("waves", randn(16, 6))
        self.positions, self.layout, self.numbering = positions, None, None

    def forward(self, x):
        mine = everyone = slice(x.size(1))
        if self.layout:
            mine = tokens_of(dist.get_rank(), self.layout)
            everyone = torch.cat([tokens_of(rank, self.layout) for rank in range(3)])
        numbers = self.numbering(mine) if self.numbering else mine
        if self.positions == "learned":
            x = x + self.table.weight[numbers]
        elif self.positions == "buffer":
            x = x * self.waves[numbers]
        elif self.positions == "computed":
            x = x + torch.arange(12)[numbers, None].sin()
        keys = all_gather(self.keys(x), 1) if self.layout else self.keys(x)
        order = torch.arange(12)
        return F.scaled_dot_product_attention(x, keys, keys, order[everyone] <= order[mine, None])


def sum_used_gradients(module):
    for parameter in module.parameters():
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad)


def gathering(layout, numbering=None):
    def shard(full):
        for part in full.modules():
            part.layout, part.numbering = layout, numbering
        return full

    return shard


def check(reference, shard, layout, example=X):
    layouts = LAYOUTS[layout], LAYOUTS[layout], sum_used_gradients
    return mplearn.compare(reference, shard, example, [3], *layouts)


@pytest.mark.parametrize(
    ("layout", "strip", "wrong"),
    [
        ("contiguous", "|....|xxxx|xxxx|", "4-11"),
        ("zigzag", "|..|xx|xxxx|xx|xx|", "2-11"),
    ],
)
def test_a_model_run_on_each_piece_alone(layout, strip, wrong):
    assert check(Causal(), gathering(layout), layout)
    report = check(Causal(), lambda full: full, layout)
    assert_lead(report, "wrong_output", "sequence_shards_run_alone")
    assert strip in repr(report) and wrong in report.findings[0].tokens.caption()
    html = report_html(report)
    assert html.count(">✗</span>") == strip.count("x") and "rank 2</div>" in html


def test_a_wrapper_that_splits_its_input_itself():
    class Wrapper(nn.Sequential):
        def forward(self, x):
            return gather_from_group(super().forward(split(x, 1)), 1)

    assert mplearn.compare(Block(), Wrapper, X, [3], after_backward=sum_gradients)
    report = mplearn.compare(Causal(), Wrapper, X[:, :11], [3])
    assert_lead(report, "wrong_output", "sequence_shards_run_alone")
    assert "|....|xxxx|xxx|" in repr(report)


@pytest.mark.parametrize("positions", ["learned", "buffer", "computed"])
def test_positions_numbered_after_the_split(positions):
    assert check(Causal(positions), gathering("contiguous"), "contiguous")
    restart = gathering("contiguous", lambda mine: mine - mine[0])
    report = check(Causal(positions), restart, "contiguous")
    assert_lead(report, "wrong_output", "positions_restart")
    assert "|....|xxxx|xxxx|" in repr(report)
    in_blocks = gathering("zigzag", lambda mine: torch.arange(4) + 4 * dist.get_rank())
    assert_lead(
        check(Causal(positions), in_blocks, "zigzag"), "wrong_output", "assumes_contiguous_shards"
    )


def test_an_unknown_mistake_gets_its_pattern_and_no_name():
    odd = gathering("contiguous", lambda mine: mine + dist.get_rank())
    lead = assert_lead(check(Causal("learned"), odd, "contiguous"), "wrong_output", "unknown")
    assert lead.tokens.first_piece_is_right() and UNEXPLAINED not in lead.advice


class NextToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(7, 6), Causal(), nn.Linear(6, 7))

    def forward(self, tokens):
        return F.cross_entropy(self.body(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


class SplitNextToken(nn.Module):
    def __init__(self, full, layout, labels, mean_of_means=False):
        super().__init__()
        self.body, self.layout = gathering(layout)(full.body), layout
        self.labels, self.mean_of_means = labels, mean_of_means

    def forward(self, tokens):
        labels = {
            "right": F.pad(TOKENS[:, 1:], (0, 1), value=-100)[
                :, tokens_of(dist.get_rank(), self.layout)
            ],
            "late": F.pad(tokens[:, 1:], (0, 1), value=-100),
        }[self.labels]
        total = F.cross_entropy(self.body(tokens).mT, labels, reduction="sum")
        count = (labels >= 0).sum()
        return total / (3 * count if self.mean_of_means else reduce_from_group(count))


@pytest.mark.parametrize(
    ("layout", "strip"), [("contiguous", "|...x|...x|....|"), ("zigzag", "|.x|.x|...x|.x|..|")]
)
def test_labels_shifted_after_the_split(layout, strip):
    def check(*how):
        layouts = LAYOUTS[layout], Partial(), sum_used_gradients
        return mplearn.compare(
            NextToken(), lambda f: SplitNextToken(f, layout, *how), TOKENS, [3], *layouts
        )

    assert check("right")
    for report in (check("late"), check("late", True)):
        assert_lead(report, "wrong_output", "labels_shifted_after_split")
        assert strip in repr(report)
    assert_lead(check("right", True), "reweighted_loss", "mean_of_rank_means")


def test_a_scalar_loss_shows_the_seams_in_its_inputs_gradient():
    class Forecast(nn.Linear):
        def forward(self, x):
            return (super().forward(x[:, :-1]) - x[:, 1:].detach()).square().mean()

    report = mplearn.compare(Forecast(6, 6), lambda f: f, X, [3], Shard(1), Partial("avg"))
    assert_lead(report, "wrong_output", "sequence_shards_run_alone")
    assert (
        "|...x|...x|....|" in repr(report)
        and report.shown_tokens()[1].but_for_a_factor
        and report.shown_tokens()[1].only_at_seams()
    )


def test_a_long_sequence_fits_a_line():
    def shard(full):
        spoilt = (torch.arange(500) == 499)[:, None] * (dist.get_rank() == 0)
        full.register_forward_hook(lambda module, inputs, y: y + spoilt)
        return full

    report = mplearn.compare(nn.Tanh(), shard, randn(1, 1000, 2), [2], Shard(1), Shard(1))
    assert report.findings[0].tokens.wrong_tokens() == [499] and ".+|." in repr(report)
    assert max(map(len, str(report.findings[0].tokens).splitlines())) <= 84


def test_a_norms_gradient_is_not_summed():
    def shard(full):
        return SplitBlock(full, lambda x: all_gather(x, 1), lambda y: reduce_scatter(y, 1))

    def sum_replicas(block):
        sum_gradients(block.ln)
        dist.all_reduce(block.b2.grad)

    def check(after_backward):
        return mplearn.compare(Block(), shard, X, [3], Shard(1), Shard(1), after_backward)

    assert check(sum_replicas)
    report = check(lambda block: dist.all_reduce(block.b2.grad))
    assert_lead(report, "partial_gradient", "replicated_gradient_not_summed", "`norm.")


def shift(*tensors):
    rank, received = dist.get_rank(), [torch.empty(x.shape) for x in tensors]
    ops = [dist.P2POp(dist.isend, x.contiguous(), (rank + 1) % 3) for x in tensors]
    ops += [dist.P2POp(dist.irecv, x, (rank - 1) % 3) for x in received]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    return received


def scores(q, k, step, causal, layout):
    mine, theirs = (tokens_of((dist.get_rank() - back) % 3, layout) for back in (0, step))
    return (q @ k.mT / 2).masked_fill((theirs > mine[:, None]) & causal, -torch.inf)


class Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, mistake, *mask):
        ctx.inputs, ctx.mistake, ctx.mask = (q, k, v), mistake, mask
        total, y = 0, 0
        for step in range(3):
            weights = scores(q, k, step, *mask).exp()
            total, y = total + weights.sum(-1, keepdim=True), y + weights @ v
            k, v = shift(k, v)
        ctx.lse, ctx.y = total.log(), y / total
        return ctx.y.clone()

    @staticmethod
    def backward(ctx, dy):
        q, k, v = ctx.inputs
        dq, dk, dv = map(torch.zeros_like, ctx.inputs)
        for step in range(1 if ctx.mistake == "one block" else 3):
            s = scores(q, k, step, *ctx.mask)
            p = s.softmax(-1).nan_to_num() if ctx.mistake == "softmax" else (s - ctx.lse).exp()
            ds = p * (dy @ v.mT - (dy * ctx.y).sum(-1, keepdim=True)) / 2
            dq, dk, dv = dq + ds @ k, dk + ds.mT @ q, dv + p.mT @ dy
            if ctx.mistake != "keys":
                k, v = shift(k, v)
            if ctx.mistake not in ("stay", "one block"):
                dk, dv = shift(dk, dv)
        return dq + (ctx.mistake == "other"), dk, dv, None, None, None


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(("causal", "layout"), [(False, "contiguous"), (True, "zigzag")])
def test_ring_attentions_backward(causal, layout):
    def check(mistake):
        along = Shard(2) if layout == "contiguous" else Indexed(2, zigzag)
        reference = Calls(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=causal))
        ring = Calls(lambda *qkv: Ring.apply(*qkv, mistake, causal, layout))
        return mplearn.compare(
            reference, lambda _: ring, tuple(randn(3, 2, 2, 12, 4)), [3], along, along
        )

    assert check(None)
    everything = "dQ, dK and dV"
    assert_lead(check("keys"), "wrong_gradient", "ring_backward_local_kv", everything)
    assert_lead(check("one block"), "wrong_gradient", "ring_backward_skips_blocks", everything)
    assert_lead(check("softmax"), "wrong_gradient", "ring_backward_local_softmax", everything)
    assert_lead(check("stay"), "wrong_gradient", "ring_kv_gradients_not_returned")
    assert "dK" not in assert_lead(check("other"), "wrong_gradient", "unknown", "dQ").message


class Layer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(6), nn.Linear(6, 24), nn.Linear(8, 6)
        self.attend = attend

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return x + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))


def fused_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def attention_by_einsum(q, k, v):
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k) / 2 + torch.full((12, 12), -torch.inf).triu(1)
    return torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1), v)


def ring_in_a_model(attend, mistake):
    model = nn.Sequential(nn.Embedding(9, 6), Layer(attend), Layer(attend), nn.Linear(6, 9))
    ids, along = torch.arange(24).view(2, 12) * 5 % 9, Indexed(1, zigzag)

    def shard(full):
        for layer in full[1:3]:
            layer.attend = lambda *qkv: Ring.apply(*qkv, mistake, True, "zigzag")
        return full

    return mplearn.compare(model, shard, ids, [3], along, along, sum_gradients)


def test_ring_attentions_backward_inside_a_model():
    assert ring_in_a_model(fused_attention, None)
    report = ring_in_a_model(fused_attention, "stay")
    assert_lead(
        report, "wrong_gradient", "ring_kv_gradients_not_returned", "2.qkv", "dK and dV are"
    )


@pytest.mark.full
@pytest.mark.parametrize("attend", [fused_attention, attention_by_einsum])
@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("keys", "ring_backward_local_kv"),
        ("one block", "ring_backward_skips_blocks"),
        ("softmax", "ring_backward_local_softmax"),
        ("other", "unknown"),
    ],
)
def test_a_wrong_dq_inside_a_model(attend, mistake, cause):
    finding = assert_lead(ring_in_a_model(attend, mistake), "wrong_gradient", cause, "dQ")
    assert ("dK" in finding.message) == (mistake != "other")
