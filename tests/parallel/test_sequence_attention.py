"""What Ulysses and ring attention both promise."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import mplearn
from mplearn.parallel import copy_to_group, reduce_from_group
from mplearn.parallel.sequence import (
    ReadableKernel,
    gather_sequence,
    ring_attention,
    ulysses_attention,
)
from tests.parallel.attention_oracle import (
    BATCH,
    MASKS,
    assert_exact,
    make_inputs,
    make_mask,
    output_and_gradients,
    own_tokens,
    plain_attention,
)
from tests.parallel.oracle import GROUPS, run_in_group
from tests.support import assert_same

both = pytest.mark.parametrize("attention", [ulysses_attention, ring_attention])
ORDERS = list(itertools.product([False, True], repeat=2))


def readable_ring(*args, **options):
    return ring_attention(*args, **options, kernel=ReadableKernel())


def check_exact(*place):
    n = place[2]
    masks = itertools.cycle(MASKS[1:] + MASKS[1:2])
    for attention, key_heads in (ring_attention, 2), (readable_ring, 2), (ulysses_attention, n):
        for causal, zigzag in ORDERS:
            order = {"causal": causal, "zigzag": zigzag}
            assert_exact(attention, place, 13, key_heads, key_heads, **order)
            assert_exact(attention, place, 11, 2 * key_heads, key_heads, next(masks), **order)
        # Some ranks have no token, and others no second chunk.
        assert_exact(attention, place, 2, n, n, known=False, causal=True, zigzag=True, scale=0.7)


@pytest.mark.parametrize(("world_size", "members"), GROUPS[:-1])
def test_outputs_and_gradients_equal_one_devices(world_size, members):
    run_in_group(check_exact, world_size, members)


@pytest.mark.full_on("sim")
def test_a_subgroup_is_exact_on_every_backend(on_backend):
    run_in_group(check_exact, 4, [1, 2, 3], **on_backend(4))


@pytest.mark.full_on("sim")
def test_a_ring_of_two_sends_to_the_rank_that_it_receives_from(on_backend):
    run_in_group(check_exact, 2, [0, 1], **on_backend(2))


def test_every_tensor_takes_its_neighbours_device():
    def check(*place):
        for attention in (ring_attention, readable_ring, ulysses_attention):
            assert_exact(attention, place, 7, 6, 3, "random", False, causal=True, zigzag=True)
            assert_exact(attention, place, 7, 3, 3, causal=True)

    run_in_group(check, 4, [1, 2, 3], gpus=True)


@both
def test_it_is_torchs_attention_on_one_rank(attention):
    def check(group, rank, n, device):
        inputs = make_inputs(6, 2, 2, device)
        with torch.random.fork_rng(devices=[]):
            expected = F.scaled_dot_product_attention(*inputs, None, 0.3, True)
        assert torch.equal(attention(*inputs, causal=True, zigzag=True, dropout=0.3), expected)

    assert run_in_group(check, 1, [0]).trace == ((),)


@both
def test_pieces_may_have_any_sizes_when_the_ranks_exchange_them(attention):
    def check(group, rank, n, device):
        whole = make_inputs(9, 3, 3, device)
        expected = output_and_gradients(lambda *x: plain_attention(*x, True), whole)
        actual = output_and_gradients(
            lambda *x: attention(*x, causal=True), [x.split([2, 0, 7], 2)[rank] for x in whole]
        )
        assert_same(actual, [x.split([2, 0, 7], 2)[rank] for x in expected])

    run_in_group(check, 3, [0, 1, 2])


@both
def test_any_strides_will_do(attention):
    def check(group, rank, n, device):
        whole = make_inputs(8, 2, 2, device)
        leaves = [x.mT.contiguous().mT.requires_grad_() for x in own_tokens(whole, rank, n, False)]
        attention(*leaves).sum().backward()  # this gradient is one number, expanded
        plain_attention(*(x.requires_grad_() for x in whole)).sum().backward()
        assert_same([x.grad for x in leaves], own_tokens([x.grad for x in whole], rank, n, False))

    run_in_group(check, 2, [0, 1])


@both
def test_it_mixes_with_calls_on_other_groups(attention):
    def program():
        torch.set_default_dtype(torch.float64)
        torch.manual_seed(0)
        rank, column = divmod(dist.get_rank(), 2)
        sequence = [dist.new_group([first, first + 2, first + 4]) for first in (0, 1)][column]
        tensor = [dist.new_group([first, first + 1]) for first in (0, 2, 4)][rank]
        whole = make_inputs(10, 3, 3, "cpu")

        def sharded(*inputs):
            inputs = [copy_to_group(x, tensor) * (column + 1) for x in inputs]
            out = attention(*inputs, sequence, length=10, causal=True, zigzag=True)
            return reduce_from_group(out, tensor)

        def plain(*inputs):
            return sum(plain_attention(*(x * factor for x in inputs), True) for factor in (1, 2))

        actual = output_and_gradients(sharded, own_tokens(whole, rank, 3, True))
        assert_same(actual, own_tokens(output_and_gradients(plain, whole), rank, 3, True))

    assert mplearn.run(program, 6).hazards == []


def check_dropout(attention, dtype=torch.float64, tolerance=1e-12, masked=True):
    """With the identity for values, the output is the weights that dropout kept."""

    def check(group, rank, n, device):
        length = 16
        whole = [x.to(dtype).double() for x in make_inputs(length, 2 * n, n, device, width=length)]
        mask = make_mask("documents" if masked else None, length, device)
        inputs = [x.to(dtype) for x in own_tokens(whole, rank, n, True)]
        identity = torch.eye(length, dtype=dtype).to(device).expand(BATCH, n, -1, -1)

        def attend(*x):
            options = {"length": length, "causal": True, "zigzag": True, "mask": mask}
            return attention(*x, group, dropout=0.25, **options)

        def draws():
            return torch.rand(3, device=device).tolist()

        torch.manual_seed(rank)
        weights = attend(*inputs[:2], *own_tokens([identity], rank, n, True))
        next_draws = draws()
        kept = gather_sequence(weights, 2, group, zigzag=True) != 0
        allowed = plain_attention(*whole[:2], identity.double(), True, mask) != 0
        assert 0.65 < kept.sum() / allowed.sum() < 0.85
        expected = output_and_gradients(
            lambda *x: plain_attention(*x, True, mask, kept=kept.double() / 0.75), whole
        )
        for wrapped in (
            attend,
            lambda *x: checkpoint(attend, *x, use_reentrant=False),
            lambda *x: checkpoint(attend, *x, use_reentrant=True),
        ):
            torch.manual_seed(rank)
            actual = [x.double() for x in output_and_gradients(wrapped, inputs)]
            wanted = own_tokens(expected, rank, n, True)
            torch.testing.assert_close(actual, wanted, rtol=tolerance, atol=tolerance)
            assert draws() == next_draws  # backward left the generator alone

    return check


@both
@pytest.mark.parametrize("gpus", [False, True])
def test_backward_replays_dropout_also_under_a_checkpoint(attention, gpus):
    run_in_group(check_dropout(attention), 4, [1, 2, 3], gpus=gpus)


@pytest.mark.parametrize("attention", [ulysses_attention, ring_attention, readable_ring])
def test_autocast_sends_16_bits_and_equals_casting_first(attention):
    def check(group, rank, n, device):
        query, key, value = own_tokens(make_inputs(8, 2, 2, device), rank, n, False)
        inputs = query.float(), key.float(), value.bfloat16()

        def attend(*x):
            return attention(*x, length=8, causal=True)

        expected = output_and_gradients(attend, [x.bfloat16() for x in inputs])
        with torch.autocast("cpu"):
            actual = output_and_gradients(attend, inputs)
        assert actual[0].dtype == torch.bfloat16
        assert all(torch.equal(a.bfloat16(), b) for a, b in zip(actual, expected))

    trace = run_in_group(check, 2, [0, 1]).trace.select(phase="forward")
    assert {event.dtype for event in trace[0]} == {torch.bfloat16}


@both
def test_misuse_is_named_before_anything_is_sent(attention):
    def check(group, rank, n, device):
        x, allowed = torch.ones(1, 4, 3, 2), torch.ones(6, 6, dtype=torch.bool)
        for message, inputs, options in [
            (r"They are \[4, 3, 2\]", (x[0], x[0], x[0]), {}),
            ("the same but for their number of heads", (x, x[:, :, :2], x[:, :, :2]), {}),
            ("the same but for their number of heads", (x, x, x[..., :1]), {}),
            ("4 query heads cannot share 3 KV heads", (x, x[:, :3], x[:, :3]), {}),
            ("one floating-point dtype", (x, x.float(), x), {}),
            ("Pass the whole sequence's length", (x, x, x), {"length": 3}),
            ("dropout must be", (x, x, x), {"dropout": 1.0}),
            ("mask must be boolean", (x, x, x), {"mask": allowed.float()}),
            ("not this rank's shard", (x, x, x), {"mask": allowed[:3]}),
            ("the same for every head", (x, x, x), {"mask": allowed.expand(1, 4, 6, 6)}),
        ]:
            with pytest.raises(ValueError, match=message):
                attention(*inputs, **{"length": 6, **options})

    assert run_in_group(check, 2, [0, 1]).trace == ((), ())


def test_ulysses_refuses_heads_that_the_ranks_cannot_share():
    def check(group, rank, n, device):
        with pytest.raises(ValueError, match=r"3 ranks cannot share 2 KV heads.*ring_attention"):
            ulysses_attention(*make_inputs(4, 6, 2, device))

    run_in_group(check, 3, [0, 1, 2])
