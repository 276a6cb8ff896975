"""With dropout on, replicas agree and shards differ, also when backward recomputes."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import mplearn
from mplearn.models import GPT, parallelize
from mplearn.parallel import ParallelSelfAttention, RandomStream, StreamDropout
from mplearn.parallel.modules import shard_specs_in
from tests.models.support import batch, randomised, small
from tests.parallel.oracle import GROUPS, run_in_group
from tests.support import assert_same


def distinct(x, group):
    everyone = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, x.detach().contiguous(), group=group)
    return len({tuple(other.flatten().tolist()) for other in everyone})


def replicas_agree(group, rank, n, device):
    config = small(n, dropout=0.3, layers=1)
    full, (tokens, targets) = randomised(GPT(config), device), batch(config, device)
    torch.manual_seed(rank)  # which must not matter
    layouts = [{"tensor": group}, {"tensor": group, "sequence_parallel": True}]
    layouts += [{"context": group, "context_method": method} for method in ("ring", "ulysses")]
    for layout in layouts:
        outcomes = []
        for recompute in (False, True):
            share = parallelize(full, **layout)
            share.transformer.recompute = recompute
            first, second = share(tokens, targets), share(tokens, targets)  # as a pipeline would
            first.backward()
            third = share(tokens, targets)
            (second + third).backward()
            losses = torch.stack([first, second, third, share.eval()(tokens, targets)])
            assert len(losses.unique()) == 4
            assert distinct(losses, group) == 1
            shards = shard_specs_in(share)
            replicated = [p.grad.flatten() for p in share.parameters() if p not in shards]
            assert distinct(torch.cat(replicated), group) == 1
            outcomes.append([losses, *(p.grad for p in share.parameters())])
        assert_same(*outcomes)
        assert_same(losses[-1], full.eval()(tokens, targets))
        full.train()


@pytest.mark.full_on("gloo")
def test_replicas_agree_and_recomputing_changes_nothing(on_backend):
    run_in_group(replicas_agree, *GROUPS[-1], **on_backend(4))


def shards_differ(group, rank, n, device):
    full = GPT(small(n, dropout=0.5)).to(device)
    ones = torch.ones(1, 8 * n, 4 * n, device=device)
    layouts = [{"tensor": group}, {"tensor": group, "sequence_parallel": True}, {"context": group}]
    for layout, masks in zip(layouts, [1, n, n]):
        share = parallelize(full, **layout)
        first, second = share.transformer.layers
        dropouts = share.embedding.dropout, first.attention_dropout, first.mlp_dropout
        assert [distinct(dropout(ones), group) for dropout in dropouts] == [masks] * 3
        assert not first.mlp_dropout(ones).equal(second.mlp_dropout(ones))

    # Give every rank the same heads, so that only the masks can tell them apart.
    attention = parallelize(full.transformer.layers[0].attention, group)
    for parameter in attention.parameters():
        torch.nn.init.constant_(parameter, 0.1)
    seen = []
    attention.out.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    attention(ones), attention.eval()(ones)
    assert [distinct(heads, group) for heads in seen] == [n, 1]


def test_shards_get_different_masks(on_backend):
    run_in_group(shards_differ, *GROUPS[-1], **on_backend(4))


def test_streams_under_the_device_check():
    run_in_group(shards_differ, 3, [1, 2], gpus=True)


def test_a_stream_drops_the_right_share_and_leaves_the_default_generator_alone():
    state = torch.get_rng_state()
    y = StreamDropout(0.25, RandomStream(0))(torch.ones(20_000))
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert y.mean().item() == pytest.approx(1, abs=0.02)
    assert torch.get_rng_state().equal(state)


def test_torchs_own_checkpoint_is_refused_rather_than_wrong():
    x = torch.ones(4, requires_grad=True)
    y = checkpoint(StreamDropout(0.5, RandomStream(0)), x, use_reentrant=False)
    with pytest.raises(ValueError, match=r"use mplearn\.parallel\.recompute"):
        y.sum().backward()


def test_attention_dropout_needs_a_stream():
    with pytest.raises(mplearn.RankError, match="needs an RNG state"):
        mplearn.run(partial(ParallelSelfAttention, 8, 2, dropout=0.1), 2)
