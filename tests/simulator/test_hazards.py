"""Programs that finish on one backend or by luck, and sound ones that look like them."""

import io

import pytest
import torch
import torch.distributed as dist

import mplearn
from tests.launch.programs import all_gather_single
from tests.support import one_line

pytestmark = pytest.mark.usefixtures("shared_modules")


def wait_all(*handles):
    for handle in handles:
        handle.wait()


def other():
    return 1 - dist.get_rank()


def x(*shape):
    return torch.ones(shape or 2)


def unbatched_exchange():
    wait_all(dist.isend(x(), other()), dist.irecv(x(), other()))


def groups_in_opposite_orders():
    groups = [dist.new_group(), dist.new_group()][:: 1 - 2 * dist.get_rank()]
    futures = [dist.all_reduce(x(), group=group, async_op=True).get_future() for group in groups]
    torch.futures.wait_all(futures)


def sorted_by_tag():
    if dist.get_rank() == 0:
        wait_all(dist.isend(x(), 1, tag=1), dist.isend(x(), 1, tag=2))
    else:
        wait_all(dist.irecv(x(), 0, tag=2), dist.irecv(x(), 0, tag=1))


def any_source():
    assert dist.recv(x()) == 1 if dist.get_rank() == 0 else dist.send(x(), 0) is None


def half_batched():
    dist.barrier()
    if dist.get_rank() == 0:
        wait_all(*dist.batch_isend_irecv([dist.P2POp(dist.isend, x(), 1)]))
    else:
        dist.recv(x(), 0)


def batch_among_some(first=lambda: None):
    first()
    if dist.get_rank() < 2:
        op = dist.irecv if dist.get_rank() else dist.isend
        wait_all(*dist.batch_isend_irecv([dist.P2POp(op, x(), other())]))


def waited_twice():
    handle = (dist.irecv if dist.get_rank() else dist.isend)(x(), other())
    wait_all(handle, handle)


def changed_before_wait():
    buffer = x()
    handle = dist.all_reduce(buffer, async_op=True)
    buffer += 1
    handle.wait()


def read_before_wait(read):
    def program():
        whole = x(2, 2)
        handle = dist.all_reduce(whole[0], async_op=True)
        read(whole)
        handle.wait()

    return program


def read_before_wait_in_backward():
    def hook(grad):
        read_before_wait(torch.sum)()

    leaf = x().requires_grad_()
    leaf.register_hook(hook)
    leaf.sum().backward()


def gradient_returned_in_flight():
    handles = []

    class Overlapped(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, grad):
            grad = grad.clone()
            handles.append(dist.all_reduce(grad, async_op=True))
            return grad

    Overlapped.apply(2 * x().requires_grad_()).sum().backward()
    wait_all(*handles)


def after_reduce(use):
    def program():
        loss = x(1)
        dist.reduce(loss, 0)
        return use(loss)

    return program


def with_handles(use):
    def program():
        use(
            dist.batch_isend_irecv(
                [dist.P2POp(op, x(), other()) for op in (dist.isend, dist.irecv)]
            )
        )

    return program


def unpack(handles):
    sending, receiving = handles
    wait_all(sending, receiving)


def group_created_by_members_only():
    if dist.get_rank() < 2:
        dist.new_group([0, 1])


def uneven_all_gather():
    pieces = [x(1), x(2)]
    dist.all_gather(pieces, (dist.get_rank() + 5) * x(dist.get_rank() + 1))
    assert torch.cat(pieces).tolist() == [5, 6, 6]


def ring_of_one():
    wait_all(*dist.batch_isend_irecv([dist.P2POp(op, x(), 0) for op in (dist.isend, dist.irecv)]))


HAZARDS = [
    (ring_of_one, 1, "unsupported", "the rank itself"),
    (gradient_returned_in_flight, 2, "used_before_wait", ".backward()"),
    (
        read_before_wait(lambda whole: x().requires_grad_().backward(whole[0])),
        2,
        "used_before_wait",
        "backward",
    ),
    (
        read_before_wait(lambda whole: whole[0][torch.tensor([0])]),
        2,
        "used_before_wait",
        "whole[0][",
    ),
    (
        read_before_wait(lambda whole: torch.save(whole, io.BytesIO())),
        2,
        "used_before_wait",
        "torch.save",
    ),
    (
        with_handles(lambda h: wait_all(h.pop(), h.pop())),
        2,
        "batch_handles",
        "one handle for the whole batch",
    ),
    (read_before_wait(lambda whole: whole.T * 2), 2, "used_before_wait", "whole.T * 2"),
    (read_before_wait(lambda whole: whole[0, 1].item()), 2, "used_before_wait", "async_op=True"),
    (read_before_wait(dist.all_reduce), 2, "used_before_wait", "read(whole)"),
    (read_before_wait_in_backward, 2, "used_before_wait", "read(whole)"),
    (after_reduce(lambda loss: (loss / 2).item()), 2, "reduce_off_root", "(loss / 2).item()"),
    (after_reduce(lambda loss: loss), 2, "reduce_off_root", "returns its buffer"),
    (with_handles(unpack), 2, "batch_handles", "one handle for the whole batch"),
    (with_handles(lambda h: wait_all(h[0], h[1])), 2, "batch_handles", "for handle in handles"),
    (unbatched_exchange, 2, "ordering", "rank 0 → rank 1 → rank 0"),
    (groups_in_opposite_orders, 2, "ordering", "all_reduce on group 2"),
    (sorted_by_tag, 2, "tags", "would swap these messages"),
    (any_source, 2, "any_source", "Pass `src=`"),
    (half_batched, 2, "half_batched", "both ends or on neither"),
    (batch_among_some, 3, "early_batch", "leaves out rank 2"),
    (waited_twice, 2, "waited_twice", "exactly once"),
    (changed_before_wait, 2, "used_before_wait", "dist.all_reduce(buffer, async_op=True)"),
    (lambda: dist.all_reduce(x(), async_op=True) and None, 2, "never_waited", ".wait()"),
    (lambda: dist.get_rank() or (dist.isend(x(), 1) and None), 2, "no_partner", "isend to rank 1"),
    (group_created_by_members_only, 3, "group_creation", "never created on rank 2"),
    (lambda: dist.all_reduce(x(2, 3).T), 2, "not_contiguous", "strides [1, 3]"),
    (lambda: dist.all_gather([x(), x()], x(2, 3)[:, 0]), 2, "not_contiguous", "NCCL, which raises"),
    (uneven_all_gather, 2, "shape", "gloo, which raises"),
    (lambda: all_gather_single(x(2, 3), x(3)), 2, "shape", "joined along dimension 0"),
    (lambda: dist.all_reduce(x().int(), dist.ReduceOp.BOR), 2, "unsupported", "bitwise"),
    (lambda: dist.all_reduce(x().int(), dist.ReduceOp.AVG), 2, "unsupported", "averages integers"),
    (lambda: dist.all_reduce(x().to(torch.float8_e4m3fn)), 2, "unsupported", "8-bit"),
]


@pytest.mark.parametrize(("program", "ranks", "kind", "phrase"), HAZARDS)
def test_hazard(program, ranks, kind, phrase):
    (hazard,) = mplearn.run(program, ranks).hazards
    assert hazard.kind == kind
    for expected in (phrase, "test_hazards.py:", "Fails on:", "Fix:"):
        assert expected in one_line(hazard)


@pytest.mark.parametrize("program", [unbatched_exchange, sorted_by_tag, half_batched])
def test_gloo_really_passes_these_and_its_trace_shows_the_hazard_too(program):
    assert mplearn.run(program, 2, backend="gloo").hazards == mplearn.run(program, 2).hazards


def test_a_forgotten_wait_is_wrong_every_time():
    def program():
        buffer = x()
        handle = dist.all_reduce(buffer, async_op=True)
        dist.barrier()
        early = buffer.clone()
        handle.wait()
        return early.tolist(), buffer.tolist()

    assert mplearn.run(program, 2).results == [([1, 1], [2, 2])] * 2


def alternating_exchange():
    calls = [lambda: dist.isend(x(), other()), lambda: dist.irecv(x(), other())]
    wait_all(*(call() for call in calls[:: 1 - 2 * dist.get_rank()]))


def outstanding_work_on_another_group():
    handle = dist.all_reduce(x(), group=dist.new_group(), async_op=True)
    dist.all_reduce(x())
    handle.wait()


def tags_in_order():
    for tag in (7, 3):
        (dist.recv if dist.get_rank() else dist.send)(x(), other(), tag=tag)


def another_part_of_the_buffer():
    whole = x(4)
    handle = dist.all_reduce(whole[:2], async_op=True)
    whole[2:] += 1
    handle.wait()


def polling():
    buffer = x()
    handle = dist.all_reduce(buffer, async_op=True)
    while not handle.is_completed():
        pass
    assert buffer.tolist() == [2, 2]


def local_group():
    if dist.get_rank() == 1:
        dist.barrier(dist.new_group([1], use_local_synchronization=True))


@pytest.mark.parametrize(
    "program",
    [
        alternating_exchange,
        outstanding_work_on_another_group,
        tags_in_order,
        another_part_of_the_buffer,
        polling,
        read_before_wait(
            lambda whole: (whole[1] * 2, whole.view(4), whole.shape, whole.new_ones(1))
        ),
        after_reduce(lambda loss: [loss.div_(2) + 1, None][dist.get_rank()]),
        after_reduce(lambda loss: (dist.broadcast(loss, 0), loss.item())),
        after_reduce(lambda loss: loss.zero_()),
        with_handles(lambda handles: [handles[i].wait() for i in range(len(handles))]),
        local_group,
        dist.monitored_barrier,
    ],
)
def test_sound_code_has_no_hazard(program):
    assert mplearn.run(program, 2).hazards == []


def test_a_batch_among_some_is_sound_after_a_collective():
    assert mplearn.run(batch_among_some, 3, args=(dist.barrier,)).hazards == []


@pytest.mark.parametrize("as_factor", [float, lambda factor: torch.tensor([float(factor)])])
def test_premul_sum_multiplies_by_each_ranks_own_factor(as_factor):
    def program():
        op = dist._make_nccl_premul_sum(as_factor(2 + 3 * dist.get_rank()))
        everywhere, on_root, shard, given = x(4), x(), x(), [x(), 10 * x()]
        handle = dist.all_reduce(everywhere[:2], op, async_op=True)
        everywhere[2:] = 0  # no part of the call
        handle.wait()
        dist.reduce(on_root, dist.get_world_size() - 1, op)
        dist.reduce_scatter(shard, given, op)
        assert not dist.get_rank() or on_root.tolist() == [7, 7]
        return everywhere.tolist(), shard[0].item(), given[0][0].item()

    run = mplearn.run(program, 2)
    assert run.results == [([7, 7, 0, 0], 7, 1), ([7, 7, 0, 0], 70, 1)]
    assert [(h.kind, h.backends) for h in run.hazards] == [("unsupported", ("gloo",))] * 3


@pytest.mark.parametrize(("added", "backends"), [(0, ("gloo",)), (1, ("gloo", "nccl"))])
def test_nccl_needs_no_wait_for_a_send_whose_buffer_is_left_alone(added, backends):
    def program():
        buffer = x()
        dist.recv(buffer, 0) if dist.get_rank() else dist.isend(buffer, 1)
        buffer += added

    hazards = mplearn.run(program, 2).hazards
    assert [(hazard.kind, hazard.backends) for hazard in hazards] == [("never_waited", backends)]
