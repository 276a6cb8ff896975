import pytest
import torch
import torch.distributed as dist

import mplearn
from mplearn import parallel
from tests.parallel.oracle import loss, run_in_group
from tests.support import assert_same


def check_all_six(shape, dim):
    def check(group, rank, n, device):
        whole = torch.randn(shape).to(device)
        terms, scales = torch.randn(2, n, *shape).to(device)

        def piece(x):
            return x.tensor_split(n, dim)[rank]

        def compare(function, mine, my_loss, expected_output, expected_gradient):
            x = mine.clone().requires_grad_()
            y = function(x)
            my_loss(y).backward()
            assert_same((y, x.grad, x), (expected_output, expected_gradient, mine))

        def gradient(total_loss, at):
            x = at.clone().requires_grad_()
            total_loss(x).backward()
            return x.grad

        def own_work(y):
            return loss(y * scales[rank])

        total, size = terms.sum(0), shape[dim]
        of_same_work, of_total = gradient(loss, whole), gradient(loss, total)
        of_all_work = gradient(lambda x: loss(x * scales), whole)
        compare(lambda x: parallel.copy_to_group(x, group), whole, own_work, whole, of_all_work)
        compare(lambda x: parallel.reduce_from_group(x, group), terms[rank], loss, total, of_total)
        compare(
            lambda x: parallel.split_to_group(x, dim, group),
            whole,
            loss,
            piece(whole),
            of_same_work,
        )
        compare(
            lambda x: parallel.reduce_scatter(x, dim, group),
            terms[rank],
            loss,
            piece(total),
            of_total,
        )
        for known in (size, None):

            def gather(x, known=known):
                return parallel.gather_from_group(x, dim, group, size=known)

            def all_gather(x, known=known):
                return parallel.all_gather(x, dim, group, size=known)

            compare(gather, piece(whole), loss, whole, piece(of_same_work))
            compare(all_gather, piece(whole), own_work, whole, piece(of_all_work))

    return check


def test_outputs_and_gradients_equal_one_devices(in_each_group):
    def check(*place):
        check_all_six((2, 7, 3), 1)(*place)  # uneven shards
        check_all_six((5, 3), -1)(*place)  # some are empty

    in_each_group(check)


def test_every_tensor_takes_its_neighbours_device():
    run_in_group(check_all_six((2, 7, 3), 1), 4, [1, 2, 3], gpus=True)


def test_an_expanded_gradient_is_not_overwritten():
    def program():
        x, z = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
        (parallel.copy_to_group(x) + z).sum().backward()
        return x.grad.tolist(), z.grad.tolist()

    assert mplearn.run(program, 2).results == [([2] * 3, [1] * 3)] * 2


def test_pieces_of_any_sizes_can_be_gathered():
    def program():
        x = torch.full([3 * dist.get_rank() + 1], 1.0 + dist.get_rank(), requires_grad=True)
        y = parallel.gather_from_group(x)
        y.backward(torch.arange(5.0))
        return y.tolist(), x.grad.tolist()

    whole = [1, 2, 2, 2, 2]
    assert mplearn.run(program, 2).results == [(whole, [0]), (whole, [1, 2, 3, 4])]


def test_misuse_is_named():
    with pytest.raises(mplearn.RankError, match="ValueError: size=9 over 2 ranks"):
        mplearn.run(lambda: parallel.gather_from_group(torch.ones(2), size=9), 2)
    with pytest.raises(mplearn.RankError, match="Rank 0 is not in this group"):
        mplearn.run(lambda: parallel.reduce_from_group(torch.ones(2), dist.new_group([1])), 2)
