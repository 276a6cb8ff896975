"""Shards that are initialised afresh, and dropout."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard

import mplearn
from tests.checking.handwritten import Block, SplitBlock, assert_lead, attend, randn


def fresh(reference, build, seed, **layouts):
    def shard(full):
        torch.manual_seed(seed(dist.get_rank()))
        return nn.Sequential(build())  # under another name

    return mplearn.compare(reference, shard, randn(3, reference.in_features), [4], **layouts)


def test_a_fresh_shard_is_told_only_what_its_numbers_show():
    torch.manual_seed(7)
    columns = {"reference": nn.Linear(16, 12), "output": Shard(-1)}
    sound = fresh(build=lambda: nn.Linear(16, 3), seed=lambda rank: rank, **columns)
    assert_lead(sound, "untraced_parameter", "weights_not_copied")
    report = fresh(build=lambda: nn.Linear(16, 3), seed=lambda rank: 0, **columns)
    lead = assert_lead(report, "untraced_parameter", "init_same_on_shards", (0, 1, 2, 3))
    assert "√" not in lead.message
    report = fresh(nn.Linear(16, 10), lambda: nn.Linear(16, 2), lambda r: r, output=Shard(-1))
    assert_lead(report, "untraced_parameter", "remainder_dropped", 10, 8)


def test_a_row_shard_with_its_own_fan_in_and_replicas_with_their_own_seeds():
    torch.manual_seed(7)
    report = fresh(nn.Linear(16, 12), lambda: nn.Linear(4, 12), lambda r: r, input=Shard(-1))
    assert_lead(report, "untraced_parameter", "init_with_shard_fan_in", "√4")
    assert (report.findings[1].tensor, report.findings[1].cause) == (
        "0.bias",
        "init_differs_on_replicas",
    )


def torchs(x, seed, p):
    with torch.random.fork_rng(devices=[x.device] if x.is_cuda else []):
        torch.manual_seed(seed)
        return F.dropout(x, p)


def by_hand(x, seed, p):
    keep = torch.rand(x.shape, generator=torch.Generator().manual_seed(seed)) > p
    return x * keep.to(x.device, x.dtype) / (1 - p)


def slice_of_a_whole_mask(x, seed, p):
    keep = torch.rand(4, 10, 12, generator=torch.Generator().manual_seed(0)) > p
    return x.masked_fill(~keep.chunk(3, -1)[dist.get_rank()], 0) / (1 - p)


class Dropping(SplitBlock):
    def __init__(self, full, inner, outer, before_sum=False):
        super().__init__(full)
        self.inner, self.outer, self.before_sum = inner, outer, before_sum

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        term = F.linear(self.inner(self.hidden(x)), self.w2)
        if self.before_sum:
            return x + self.leave(self.outer(term)) + self.outer(self.b2.expand_as(x))
        return x + self.outer(self.leave(term) + self.b2)


def with_dropout(inner, outer, before_sum=False, **options):
    def shard(full):
        return Dropping(full, inner, outer, before_sum)

    return mplearn.compare(Block(p=0.3), shard, randn(4, 10, 6), [3], dropout=True, **options)


def own(drop):
    return lambda x: drop(x, 1 + dist.get_rank(), 0.3)


def shared(drop):
    return lambda x: drop(x, 0, 0.3)


def test_two_streams_pass(on_backend):
    report = with_dropout(own(torchs), shared(by_hand), **on_backend(3))
    assert report and not report.notes and "dropout" in report.cases[0].checked


@pytest.mark.parametrize("drop", [torchs, by_hand])
def test_one_stream_is_wrong_either_way(drop):
    report = with_dropout(shared(drop), shared(drop))
    assert_lead(report, "identical_masks", "dropout_same_on_shards", (0, 1, 2), 1, "[4, 10, 4]")
    report = with_dropout(own(drop), own(drop))
    assert_lead(report, "replicas_differ", "dropout_differs_on_replicas", "output", 2)


def test_unusual_but_right_dropout_passes():
    assert with_dropout(shared(slice_of_a_whole_mask), shared(torchs))
    assert with_dropout(own(torchs), shared(torchs), before_sum=True)  # terms need one mask
    report = with_dropout(lambda x: F.dropout(x, 0.3), shared(torchs))
    assert report and "torch.manual_seed" in report.notes[0]


def test_the_default_generator_cannot_serve_both_and_dropout_must_not_vanish():
    assert_lead(
        with_dropout(nn.Dropout(0.3), nn.Dropout(0.3)), "identical_masks", "dropout_same_on_shards"
    )
    assert_lead(with_dropout(nn.Identity(), nn.Identity()), "wrong_output", "dropout_missing")


def test_dropout_inside_attention_is_seen():
    class Heads(nn.Module):
        def forward(self, x):
            return attend(x, x, x, 2, dropout_p=0.2 * self.training)

    def check(seed):
        def shard(full):
            torch.manual_seed(seed(dist.get_rank()))
            return full

        return mplearn.compare(
            Heads(), shard, randn(2, 5, 6), [3], Shard(2), Shard(2), dropout=True
        )

    assert check(lambda rank: rank)
    assert_lead(
        check(lambda rank: 0),
        "identical_masks",
        "dropout_same_on_shards",
        "scaled_dot_product_attention",
    )
