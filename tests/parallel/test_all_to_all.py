import itertools

import pytest
import torch
import torch.distributed as dist

import mplearn
from mplearn.parallel import all_to_all, shard_sizes
from tests.parallel.oracle import loss, run_in_group
from tests.support import assert_same


def assert_like_one_device(place, inputs, split_dim, concat_dim, sends=None):
    """`inputs[r]` is rank r's tensor, and `sends[r][i]` the size of its slice for rank i."""
    group, rank, n, device = place
    inputs = [x.to(device).requires_grad_() for x in inputs]
    sizes = sends or [shard_sizes(x.size(split_dim), n) for x in inputs]
    slices = [x.split(own, split_dim) for x, own in zip(inputs, sizes)]
    outputs = [torch.cat(arrived, concat_dim) for arrived in zip(*slices)]
    sum(loss((r + 1) * y) for r, y in enumerate(outputs)).backward()

    for known in None, [own[rank].size(concat_dim) for own in slices]:
        x = inputs[rank].detach().clone().requires_grad_()
        options = {"send_sizes": sends and sends[rank], "receive_sizes": known}
        y = all_to_all(x, split_dim, concat_dim, group, **options)
        loss((rank + 1) * y).backward()
        assert_same((y, x.grad, x), (outputs[rank], inputs[rank].grad, inputs[rank]))


def assert_rows_arrive(place, sends, row=(3,)):
    assert_like_one_device(place, [torch.randn(sum(own), *row) for own in sends], 0, 0, sends)


def everything(*place):
    n = place[2]
    for split_dim, concat_dim in itertools.permutations(range(3), 2):
        shapes = [[5 if d != concat_dim else (2 * r + 1) % 3 for d in range(3)] for r in range(n)]
        assert_like_one_device(place, [torch.randn(s) for s in shapes], split_dim, concat_dim - 3)
    assert_like_one_device(place, [torch.randn(2, r + 1).T for r in range(n)], 0, -2)
    assert_like_one_device(place, [torch.randn(2, r + 2) for r in range(n)], -1, 1)
    assert_like_one_device(
        place, [torch.randn(2 * n, 2) for _ in range(n)], 1, 0, [[2] + [0] * (n - 1)] * n
    )
    assert_rows_arrive(place, [[(r + 2 * i) % 3 for i in range(n)] for r in range(n)])
    assert_rows_arrive(place, [[r * (n - 1 - i) for i in range(n)] for r in range(n)], row=())
    assert_rows_arrive(place, [[r * i for i in range(n)] for r in range(n)])  # rank 0 is idle
    assert_rows_arrive(place, [[0] * n] * n)


def test_outputs_and_gradients_equal_one_devices(in_each_group):
    in_each_group(everything)


def test_every_tensor_takes_its_neighbours_device():
    run_in_group(everything, 4, [1, 2, 3], gpus=True)


def test_tokens_go_to_their_experts_and_come_back(on_backend):
    def check(group, rank, n, device):
        weights, tokens = torch.randn(n, 4, 4).to(device), torch.randn(9, 4).to(device)
        experts = torch.tensor([2, 0, 0, 2, 2, 0, 2, 2, 0], device=device)  # expert 1 gets nothing
        expected = torch.einsum(
            "ti,tio->to", tokens.requires_grad_(), weights.requires_grad_()[experts]
        )
        loss(expected).backward()

        mine = [slice(0), slice(4), slice(4, 9)][rank]  # and rank 0 has no token
        x, weight = tokens[mine].detach().requires_grad_(), weights[rank].detach().requires_grad_()
        order, sent = experts[mine].argsort(), experts[mine].bincount(minlength=n)
        received = all_to_all(sent, group=group, receive_sizes=[1] * n)
        rows = all_to_all(x[order], group=group, send_sizes=sent, receive_sizes=received)
        back = all_to_all(rows @ weight, group=group, send_sizes=received, receive_sizes=sent)
        y = back[order.argsort()]
        loss(y).backward()
        assert_same(
            (y, x.grad, weight.grad), (expected[mine], tokens.grad[mine], weights.grad[rank])
        )

    run_in_group(check, 4, [1, 2, 3], **on_backend(4))


def test_it_sends_no_padding_and_exchanges_sizes_only_if_it_must():
    def program(receive_sizes):
        x = torch.ones(3, 4, requires_grad=True)
        y = all_to_all(
            x, send_sizes=[1, 2], receive_sizes=receive_sizes and [dist.get_rank() + 1] * 2
        )
        y.relu_().sum().backward()  # in place, and with a gradient that is one number, expanded
        assert x.grad.eq(1).all()

    known, exchanged = (mplearn.run(program, 2, (given,)).trace for given in (True, None))
    assert [event.phase for event in known[0]] == ["forward", "backward"]
    assert [event.phase for event in exchanged[0]] == ["forward", "forward", "backward"]
    assert known.select(phase="forward").sent_bytes() == [2 * 16, 16]
    assert known.select(phase="backward").sent_bytes() == [16, 2 * 16]


def test_wrong_sizes_are_named_before_anything_is_sent():
    def check(group, rank, n, device):
        for message, options in [
            (r"send_sizes=\[1, 2\] must add up to 4", {"send_sizes": [1, 2]}),
            ("send_sizes must be .* 2 whole numbers", {"send_sizes": [4]}),
            ("send_sizes must be", {"send_sizes": [5, -1]}),
            ("send_sizes must be", {"send_sizes": 2}),
            ("receive_sizes must be", {"receive_sizes": torch.tensor([2.0, 2.0])}),
            (f"rank {rank} sends itself 2", {"receive_sizes": [3, 3]}),
        ]:
            with pytest.raises(ValueError, match=message):
                all_to_all(torch.ones(4, 3), **options)

    assert run_in_group(check, 2, [0, 1]).trace == ((), ())
