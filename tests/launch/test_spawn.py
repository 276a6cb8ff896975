"""A script that starts its own ranks behaves as under plain `python`."""

import subprocess
import sys
import textwrap

import pytest

import mplearn
from mplearn.launch.backends import loopback_environment, python_environment
from tests.support import one_line

HEAD = "import os, sys, time, torch, torch.distributed as dist, torch.multiprocessing as mp\n"
TWICE = """
    CHANGED = "no"

    def work(rank, size, folder, copied, queue, shared):
        dist.init_process_group("gloo", f"file://{folder}/{size}", rank=rank, world_size=size)
        total = torch.ones(1)
        dist.all_reduce(total)
        time.sleep(0.1 * rank)
        copied.append(rank)
        shared[rank] = total.item()
        queue.put((rank, __name__, CHANGED, os.environ["SET"], os.environ.get("RANK")))
        dist.destroy_process_group()

    if __name__ == "__main__":
        print("parent")
        CHANGED = os.environ["SET"] = "yes"
        copied, queue = [], mp.get_context("spawn").SimpleQueue()
        shared = torch.zeros(3).share_memory_()
        mp.spawn(work, (3, sys.argv[1], copied, queue, shared), nprocs=3)
        print(copied, shared.tolist(), sorted(queue.get() for _ in range(3)))
        context = mp.spawn(work, (1, sys.argv[1], copied, queue, shared), nprocs=1, join=False)
        print(queue.get()[0])
        while not context.join():
            pass
        print(shared.tolist())
"""
EXPECTED = [
    "parent",
    f"[] [3.0, 3.0, 3.0] {[(rank, '__mp_main__', 'no', 'yes', None) for rank in range(3)]}",
    "0",
    "[1.0, 3.0, 3.0]",
]


@pytest.fixture
def write(tmp_path):
    def write(source):
        (tmp_path / "train.py").write_text(HEAD + textwrap.dedent(source))
        return tmp_path / "train.py"

    return write


@pytest.mark.parametrize("backend", ["sim", pytest.param("gloo", marks=pytest.mark.full)])
def test_the_parent_runs_once_and_waits(write, tmp_path, backend, capsys):
    assert mplearn.run_script(write(TWICE), 3, [tmp_path], backend).hazards == []
    assert capsys.readouterr().out.splitlines() == [f"[rank 0] {line}" for line in EXPECTED]


@pytest.mark.full
def test_plain_python_prints_the_same(write, tmp_path):
    environment = python_environment() | loopback_environment()
    command = [sys.executable, write(TWICE), tmp_path]
    assert subprocess.check_output(command, env=environment, text=True).splitlines() == EXPECTED


def test_ranks_that_are_forked_one_by_one(write, capsys):
    script = """
        queue = mp.get_context("fork").Queue()
        shared, private = torch.zeros(2).share_memory_(), torch.zeros(1)

        def work(rank):
            dist.init_process_group("gloo", rank=rank, world_size=2)
            dist.all_reduce(private.add_(1))
            shared[rank] = private.item()
            queue.put(rank)

        workers = [mp.get_context("fork").Process(target=work, args=(r,)) for r in range(2)]
        for worker in workers:
            worker.start()
        print(sorted([queue.get(), queue.get()]), shared.tolist(), private.item())
        print([worker.join() or worker.exitcode for worker in workers])
    """
    assert [len(events) for events in mplearn.run_script(write(script), 2).trace] == [1, 1]
    assert capsys.readouterr().out == "[rank 0] [0, 1] [2.0, 2.0] 0.0\n[rank 0] [0, 0]\n"


def test_a_torchrun_script_that_could_spawn_gets_all_its_ranks(write):
    script = """
        if "RANK" not in os.environ:
            mp.spawn(print, nprocs=2)
        dist.init_process_group("gloo")
        dist.barrier()
    """
    assert [len(events) for events in mplearn.run_script(write(script), 2).trace] == [1, 1]


def test_each_node_has_a_parent(write, capsys):
    script = """
        def work(index, node):
            dist.init_process_group("nccl", rank=2 * node + index, world_size=4)
            total = torch.ones(1, device=index)
            dist.all_reduce(total)
            print(total.item())

        if __name__ == "__main__":
            mp.spawn(work, (int(os.environ["GROUP_RANK"]),), torch.cuda.device_count())
    """
    assert mplearn.run_script(write(script), 4, nodes=2).hazards == []
    assert sorted(capsys.readouterr().out.splitlines()) == [f"[rank {r}] 4.0" for r in range(4)]


def test_workers_that_choose_their_own_ports_never_meet(write):
    script = """
        def work(rank):
            os.environ["MASTER_PORT"] = str(29000 + rank)
            dist.init_process_group("gloo", rank=rank, world_size=2)

        if __name__ == "__main__":
            mp.spawn(work, nprocs=2)
    """
    with pytest.raises(mplearn.DeadlockError, match="waits at port 29001") as failure:
        mplearn.run_script(write(script), 2)
    assert failure.value.cause == "different_addresses"


def test_a_spawn_without_a_main_guard_is_a_hazard(write):
    (hazard,) = mplearn.run_script(write("mp.spawn(abs, nprocs=2)"), 2).hazards
    assert hazard.kind == "no_main_guard" and "train.py:2" in one_line(hazard)
