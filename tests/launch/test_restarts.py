"""torchrun keeps one store when it restarts the ranks."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

import mplearn
from mplearn.launch.backends import python_environment
from mplearn.launch.restarts import fresh_store
from mplearn.launch.torchrun_launcher import _ONE_MACHINE
from tests.support import unused_port


def test_each_attempt_gets_an_empty_store_that_all_its_ranks_share():
    store = dist.HashStore()

    def rank(number, size, late, attempt):
        time.sleep(0.05 * (number == late))
        own = fresh_store(store, number, size, timedelta(seconds=30))
        own.set(f"address {number}", attempt)
        return {own.get(f"address {other}").decode() for other in range(size)}

    for attempt, size, late in ("a", 3, 0), ("b", 3, 0), ("c", 2, 1), ("d", 4, 0):
        with ThreadPoolExecutor(size) as pool:
            ranks = [pool.submit(rank, number, size, late, attempt) for number in range(size)]
        assert [each.result() for each in ranks] == [{attempt}] * size
        store.add("mplearn/tickets", 1)  # an attempt whose ranks died while they were meeting
        with pytest.raises(mplearn.Error, match="Only 1 of 3 ranks started"):
            fresh_store(store, 0, 3, timedelta(seconds=0.02))


LATE_AFTER_A_CRASH = """
import os, time, torch, torch.distributed as dist, mplearn
restarts, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
time.sleep(3 * (restarts == rank + 1))  # gloo chooses which end connects, so each is late once
with mplearn.process_group("gloo", timeout=20):
    x = torch.ones(1)
    dist.all_reduce(x, group=dist.new_group([0, 1]))
    mplearn.print0("attempt", restarts, "sums to", int(x))
    dist.barrier()
    if restarts < 2:
        os._exit(1)
"""


@pytest.mark.full
@pytest.mark.parametrize(
    "form", [_ONE_MACHINE, ["--master-addr=127.0.0.1"]], ids=["c10d", "static"]
)
def test_a_restart_works_when_a_rank_is_late(form, tmp_path):
    (tmp_path / "late.py").write_text(LATE_AFTER_A_CRASH)
    flags = [*form, f"--master-port={unused_port()}", "--nproc-per-node=2", "--max-restarts=2"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, tmp_path / "late.py"]
    with subprocess.Popen(command, env=python_environment(), stdout=subprocess.PIPE) as torchrun:
        try:
            output, _ = torchrun.communicate(timeout=150)
        finally:
            torchrun.terminate()  # SIGKILL would leave its workers behind
    assert (torchrun.returncode, output.count(b"sums to 2")) == (0, 3)
