"""Mistakes in a pipeline's step, and in the weights of microbatches and ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Partial, Shard

import mplearn
from mplearn.checking import OnRank
from tests.checking.handwritten import assert_lead, sum_gradients

TOKENS, EVEN = torch.randint(7, (2, 12, 5), generator=torch.Generator().manual_seed(0))
UNEVEN = EVEN.masked_fill(torch.arange(5) > torch.arange(12)[:, None] // 3, -100)


class Model(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.embed, self.middle = nn.Embedding(7, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.head = nn.Linear(4, 7)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens, labels):
        return F.cross_entropy(self.head(self.middle(self.embed(tokens))).mT, labels)


def by_tokens(logits, labels, everything, m):
    return F.cross_entropy(logits, labels, reduction="sum") / (everything != -100).sum()


def mean_over(power):
    return lambda logits, labels, everything, m: F.cross_entropy(logits, labels) / m**power


def pipeline(loss_of=by_tokens, labels=EVEN, m=4, tied=False, **options):
    """GPipe on three stages."""

    def step(stage, tokens, labels):
        rank, waiting, total = dist.get_rank(), [], torch.zeros(())
        rows = torch.arange(12).tensor_split(m)

        def receive(microbatch, source):
            dist.recv(buffer := torch.empty(len(rows[microbatch]), 5, 4), source)
            return buffer

        def forward(i):
            x = tokens[rows[i]] if rank == 0 else receive(i, rank - 1).requires_grad_()
            y = stage(x)
            if rank == 2:
                y = loss_of(y.mT, labels[rows[i]], labels, m)
                total.add_(y.detach())
            else:
                dist.send(y.detach(), rank + 1)
            waiting.append((i, x, y))

        def backward():
            i, x, y = waiting.pop(0)
            y.backward(None if rank == 2 else receive(i, rank + 1))
            if rank:
                dist.send(x.grad, rank - 1)

        for i in range(m):
            forward(i)
        while waiting:
            backward()
        return total if rank == 2 else None

    def stage(full):
        return [full.embed, full.middle, full.head][dist.get_rank()]

    options |= {"input": (OnRank(0), OnRank(-1)), "output": OnRank(-1), "step": step}
    return mplearn.compare(Model(tied), stage, (TOKENS, labels), [3], **options)


def test_a_tie_across_stages():
    def sum_the_tie(stage):
        ends = dist.new_group([0, 2])
        if dist.get_rank() != 1:
            dist.all_reduce(stage.weight.grad, group=ends)

    assert pipeline(tied=True, after_backward=sum_the_tie)
    facts = "tied_gradient_not_summed", (0, 2), "`embed.weight`", "`head.weight`"
    assert_lead(pipeline(tied=True), "partial_gradient", *facts, tensor="embed.weight.grad")


def test_a_tie_is_not_blamed_for_data_parallelism():
    def all_but_the_tie(model):
        for name, parameter in model.named_parameters():
            if name != "embed.weight":
                dist.all_reduce(parameter.grad)
                parameter.grad /= 2

    layouts = Shard(0), Partial("avg"), all_but_the_tie
    report = mplearn.compare(Model(True), lambda full: full, (TOKENS, EVEN), [2], *layouts)
    assert_lead(report, "partial_gradient", "gradient_not_averaged")


def test_a_loss_that_is_not_divided_or_divided_twice():
    assert pipeline(mean_over(1))
    undivided = "wrong_output", "sum_of_microbatch_means"
    assert_lead(pipeline(mean_over(0)), *undivided, 4)
    assert_lead(pipeline(mean_over(2), m=6), "wrong_output", "divided_twice", 6)
    assert_lead(pipeline(mean_over(0), m=3), *undivided, "number of ranks")  # which is 3 too
    summed = pipeline(lambda y, labels, *_: F.cross_entropy(y, labels, reduction="sum"))
    assert_lead(summed, "wrong_output", "sum_instead_of_mean", 60)


@pytest.mark.parametrize(("factor", "cause"), [(4, "sum_of_microbatch_means"), (6, "wrong_scale")])
def test_gradients_alone_are_scaled(factor, cause):
    def loss_of(*arguments):
        loss = by_tokens(*arguments)
        return factor * loss - (factor - 1) * loss.detach()

    assert_lead(pipeline(loss_of), "scaled_gradient", cause, factor)


def test_a_mean_for_each_microbatch_over_unequal_counts():
    assert pipeline(labels=UNEVEN) and pipeline(m=5)
    report = pipeline(mean_over(1), UNEVEN)
    assert_lead(report, "reweighted_loss", "mean_of_microbatch_means", 0.25, "0.1, 0.2, 0.3, 0.4")
    assert_lead(
        pipeline(mean_over(1), m=5),
        "reweighted_loss",
        "mean_of_microbatch_means",
        "0.25, 0.25, 0.167",
    )
    assert_lead(pipeline(mean_over(0), UNEVEN), "reweighted_loss", "sum_of_microbatch_means")


def test_a_mean_for_each_rank_over_unequal_counts():
    def average(model):
        sum_gradients(model)
        for parameter in model.parameters():
            parameter.grad /= 2

    def check(labels):
        layouts = Shard(0), Partial("avg"), average
        return mplearn.compare(Model(), lambda full: full, (TOKENS, labels), [2], *layouts)

    assert check(EVEN)
    assert_lead(check(UNEVEN), "reweighted_loss", "mean_of_rank_means", "0.3, 0.7")


def test_accumulation_without_any_transfer():
    def check(divisor, clear=False):
        def step(model, tokens, labels):
            total = 0
            for microbatch in zip(tokens.chunk(4), labels.chunk(4)):
                if clear:
                    model.zero_grad()
                (loss := model(*microbatch) / divisor).backward()
                total += loss.detach()
            return total

        return mplearn.compare(Model(), lambda full: full, (TOKENS, EVEN), [2], step=step)

    assert check(4)
    assert_lead(check(1), "wrong_output", "sum_of_microbatch_means", 4)
    assert_lead(
        check(4, clear=True), "reweighted_loss", "accumulated_gradient_lost", "0, 0, 0, 0.25"
    )


def one_f_one_b(clamp, blocking=True):
    """One microbatch on three stages, where the first stage's warm-up would be two."""

    def step(stage, tokens, labels):
        rank, m, saved, sends = dist.get_rank(), 1, [], []
        warm_up = min(2 - rank, m) if clamp else 2 - rank

        def forward():
            x = tokens
            if rank:
                dist.recv(x := torch.empty(12, 5, 4), rank - 1)
                x.requires_grad_()
            y = stage(x) if rank < 2 else F.cross_entropy(stage(x).mT, labels)
            if rank < 2:
                sends.append((dist.send if blocking else dist.isend)(y.detach(), rank + 1))
            saved.append((x, y))

        def backward():
            x, y = saved.pop(0)
            gradient = torch.ones_like(y)
            if rank < 2:
                dist.recv(gradient, rank + 1)
            y.backward(gradient)
            if rank:
                dist.send(x.grad, rank - 1)
            return y

        for _ in range(warm_up):
            forward()
        for _ in range(m - warm_up):
            forward()
            loss = backward()
        for _ in range(warm_up):
            backward()
        for work in filter(None, sends):
            work.wait()
        return loss if rank == 2 else None

    def stage(full):
        return [full.embed, full.middle, full.head][dist.get_rank()]

    layouts = (OnRank(0), OnRank(-1)), OnRank(-1)
    return mplearn.compare(Model(), stage, (TOKENS, EVEN), [3], *layouts, step=step)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_warm_up_longer_than_the_microbatch_count(blocking):
    assert one_f_one_b(True, blocking)
    facts = ["surplus_send", "2 sends", "1 receive"] if blocking else ["unmatched_p2p", (0,)]
    assert_lead(one_f_one_b(False, blocking), "deadlock", *facts)
