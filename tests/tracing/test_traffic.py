import pytest
import torch
import torch.distributed as dist

import mplearn
from mplearn.wording import format_bytes, format_ranks

N, SIZE = 4, 96  # ranks, and the bytes of the whole tensor


def whole():
    return torch.ones(SIZE // 4)


def pieces():
    return list(whole().chunk(N))


def on_root(value):
    return value if dist.get_rank() == 1 else None


@pytest.mark.parametrize(
    ("program", "sent"),
    [
        (lambda: dist.all_reduce(whole()), [2 * (N - 1) / N * SIZE] * N),
        (lambda: dist.all_gather(pieces(), pieces()[0]), [(N - 1) / N * SIZE] * N),
        (lambda: dist.reduce_scatter(pieces()[0], pieces()), [(N - 1) / N * SIZE] * N),
        (lambda: dist.all_to_all_single(whole(), whole()), [(N - 1) / N * SIZE] * N),
        (lambda: dist.broadcast(whole(), 1), [0, SIZE, SIZE, SIZE]),
        (lambda: dist.reduce(whole(), 1), [SIZE, 0, SIZE, SIZE]),
        (lambda: dist.gather(pieces()[0], on_root(pieces()), 1), [24, 0, 24, 24]),
        (lambda: dist.scatter(pieces()[0], on_root(pieces()), 1), [0, 72, 0, 0]),
        (dist.barrier, [0] * N),
    ],
)
def test_bytes_follow_the_ring_formulas(program, sent):
    assert mplearn.run(program, N).trace.sent_bytes() == sent


def test_traffic_is_between_world_ranks():
    def program():
        group = dist.new_group([1, 2])
        if dist.get_rank() > 0:
            dist.all_reduce(whole(), group=group)
        if dist.get_rank() != 1:
            dist.send(torch.ones(1), 0) if dist.get_rank() else dist.recv(torch.ones(1), 2)

    trace = mplearn.run(program, 3).trace
    assert trace.traffic() == [[0, 0, 0], [0, 0, SIZE], [4, SIZE, 0]]
    assert trace.select(kind="send").sent_bytes() == [0, 0, 4]
    assert "all_reduce on group 1 (ranks 1, 2)" in repr(trace)


def test_wording():
    assert format_ranks([5, 0, 1, 2, 7, 8]) == "ranks 0-2, 5, 7, 8"
    assert format_ranks(range(0, 64, 2)) == "ranks 0, 2, 4, ..., 62"
    assert [format_bytes(n) for n in (96, 9999, 2.5e7)] == ["96 B", "9,999 B", "25.0 MB"]
