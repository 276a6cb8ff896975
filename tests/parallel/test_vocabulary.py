import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mplearn
from mplearn.parallel import VocabParallelEmbedding, vocab_parallel_cross_entropy
from tests.parallel.oracle import loss, run_in_group
from tests.support import assert_same


def check_embedding_and_tied_head(vocab):
    def check(group, rank, n, device):
        def piece(x, dim):
            return x.tensor_split(n, dim)[rank]

        for padding in (None, -1):
            torch.manual_seed(1)
            full = nn.Embedding(vocab, 5, padding).to(device)
            torch.manual_seed(1)
            fresh = VocabParallelEmbedding(vocab, 5, padding, group=group).to(device)
            shard = VocabParallelEmbedding.from_embedding(full, group)
            assert_same((shard.weight, fresh.weight), (piece(full.weight, 0),) * 2)
            tokens = torch.randperm(2 * vocab).view(2, -1).to(device) % vocab
            logits = F.linear(full(tokens).tanh(), full.weight)
            mine = shard.tied_head()(shard(tokens).tanh())
            loss(logits).backward()
            loss(mine).backward()
            assert_same((mine, shard.weight.grad), (piece(logits, -1), piece(full.weight.grad, 0)))

    return check


def check_cross_entropy(vocab, shape=(2, 7)):
    def check(group, rank, n, device):
        cases = itertools.product(
            ["mean", "sum", "none"], [(0, -100, 1), (0.2, 1, 1), (1, -1, 900)]
        )
        for reduction, (smoothing, ignored, size) in cases:
            logits = (size * torch.randn(*shape, vocab)).to(device).requires_grad_()
            targets = torch.randint(vocab, shape).to(device)
            targets[..., 0], targets[..., 1] = ignored, 0
            options = {
                "ignore_index": ignored,
                "label_smoothing": smoothing,
                "reduction": reduction,
            }
            expected = F.cross_entropy(logits.flatten(0, -2), targets.flatten(), **options)
            mine = logits.detach().tensor_split(n, -1)[rank].requires_grad_()
            actual = vocab_parallel_cross_entropy(mine, targets, vocab, group, **options)
            expected.square().sum().backward()
            actual.square().sum().backward()
            assert_same(actual, expected.view(actual.shape))
            torch.testing.assert_close(
                mine.grad, logits.grad.tensor_split(n, -1)[rank], rtol=1e-9, atol=1e-12 * size
            )

    return check


def everything(*place):
    check_embedding_and_tied_head(11)(*place)
    check_cross_entropy(11)(*place)


def test_equals_one_device(in_each_group):
    in_each_group(everything)


def test_under_the_device_check():
    run_in_group(everything, 2, [0, 1], gpus=True)


def test_a_rank_whose_logits_are_all_masked_out_does_no_harm():
    def check(group, rank, n, device):
        logits = torch.tensor([[1.0, 2.0, -torch.inf, -torch.inf]])
        targets, mine = torch.tensor([1]), logits.tensor_split(2, -1)[rank].requires_grad_()
        actual = vocab_parallel_cross_entropy(mine, targets, 4)
        actual.backward()
        assert_same(actual, F.cross_entropy(logits, targets))
        assert mine.grad.isfinite().all()

    run_in_group(check, 2, [0, 1])


def loss_of(width=5, target=0, **options):
    return vocab_parallel_cross_entropy(torch.ones(1, width), torch.tensor([target]), 10, **options)


@pytest.mark.parametrize(
    ("attempt", "phrase"),
    [
        (lambda: VocabParallelEmbedding(10, 2)(torch.tensor([3, 10])), "Token 10 is outside"),
        (lambda: loss_of(target=-1), "Token -1 is outside"),
        (lambda: loss_of(width=10), r"must be \[1, 5\], not \[1, 10\]"),
        (lambda: loss_of(reduction="max"), "reduction must be"),
        (lambda: loss_of(label_smoothing=2), "from 0 to 1"),
        (lambda: VocabParallelEmbedding.from_embedding(nn.Embedding(4, 2, max_norm=1)), "max_norm"),
    ],
)
def test_refusals(attempt, phrase):
    with pytest.raises(mplearn.RankError, match=phrase.replace(" ", r"\s+")):
        mplearn.run(attempt, 2)
