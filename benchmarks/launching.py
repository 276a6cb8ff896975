"""How long a small tensor-parallel step takes from launch to results, beside torch's own ways.

Then how long whole scripts take under `mplearn run`, beside torchrun.

python benchmarks/launching.py [--frameworks PYTHON]
"""

from __future__ import annotations

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from timing import describe_machine, interleaved_medians
from torch import Tensor

import mplearn
from mplearn.launch.backends import loopback_environment
from mplearn.parallel import ParallelMLP

sys.path.append(str(Path(__file__).resolve().parent.parent / "tools"))
from framework_cases import CASES, environment, mplearn_run, torchrun

PLAIN_SCRIPT = "train_ddp.py"  # it imports only torch
FRAMEWORKS = ["accelerate", "trainer", "fabric-ddp", "deepspeed-2"]  # these run on gloo too


def step() -> Tensor:
    generator = torch.Generator().manual_seed(0)  # the threaded group's ranks share the global one
    mlp = ParallelMLP(64, [256], 64, generator=generator)
    x = torch.randn(16, 64, generator=generator, requires_grad=True)
    mlp(x).square().mean().backward()
    assert x.grad is not None
    return x.grad


def on_threaded_group(ranks: int, tuned: bool = False) -> list[Tensor]:
    from torch.testing._internal.distributed import multi_threaded_pg as threaded

    store, results = dist.HashStore(), {}

    def be_rank(rank: int) -> None:
        if tuned:  # as the simulator does, so that no rank starts a pool of threads
            torch.init_num_threads()
        dist.init_process_group("threaded", rank=rank, world_size=ranks, store=store)
        results[rank] = step()
        dist.destroy_process_group()

    excepthook = sys.excepthook
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    threaded._install_threaded_pg()
    threads = [threading.Thread(target=be_rank, args=(rank,)) for rank in range(ranks)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    threaded._uninstall_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(False)
    sys.excepthook = excepthook
    return [results[rank] for rank in range(ranks)]


def be_spawned_rank(rank: int, ranks: int, store_file: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store_file}", rank=rank, world_size=ranks)
    step()
    dist.barrier()
    dist.destroy_process_group()


def on_spawned_processes(ranks: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(be_spawned_rank, (ranks, os.path.join(folder, "store")), nprocs=ranks)


def run_to_end(command: list[str]) -> None:
    variables = environment(command[0], hide_gpus="torch.distributed.run" in command)
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"This command failed: {' '.join(command)}\n{done.stderr}")


def time_script(name: str, program: str, python: str, rounds: int) -> None:
    """From the start of the command to its end. The training itself is three tiny steps."""
    for ranks in (2, 8):
        contenders = {
            f"{name}, {label}, {ranks} ranks": functools.partial(
                run_to_end, launcher(python, ranks, program)
            )
            for label, launcher in (("mplearn run", mplearn_run), ("torchrun", torchrun))
        }
        ours, theirs = interleaved_medians(contenders, rounds).values()
        print(f"ratio to torchrun: {ours / theirs:.3g}\n")


def time_functions() -> None:
    os.environ.update(loopback_environment())
    torch.set_num_threads(1)  # for every contender alike
    torch.testing.assert_close(mplearn.run(step, 8).results, on_threaded_group(8))

    simulator = {"simulator, 8 ranks, trace on": lambda: mplearn.run(step, 8)}
    threaded = {
        "torch's threaded test group, 8 ranks": lambda: on_threaded_group(8),
        "the same, tuned": lambda: on_threaded_group(8, tuned=True),
    }
    ours, plain, tuned = interleaved_medians(simulator | threaded, 301).values()
    print(
        f"ratio to the threaded group: {ours / plain:.3g}, to the tuned one: {ours / tuned:.3g}\n"
    )

    gloo = {"mplearn.run on gloo, 2 ranks, warm": lambda: mplearn.run(step, 2, backend="gloo")}
    for contender, ranks, rounds in ((simulator, 8, 5), (gloo, 2, 7)):
        spawned = {
            f"mp.spawn with gloo, {ranks} ranks": functools.partial(on_spawned_processes, ranks)
        }
        ours, theirs = interleaved_medians(contender | spawned, rounds).values()
        print(f"ratio to mp.spawn: {ours / theirs:.3g}\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--frameworks",
        metavar="PYTHON",
        help="time the frameworks instead, with the Python that tools/test_frameworks.py installs",
    )
    parser.add_argument("--rounds", type=int, default=3, help="for each script (default: 3)")
    options = parser.parse_args()
    python = shutil.which(options.frameworks or sys.executable)
    if python is None:
        parser.error(f"--frameworks needs a Python program, and {options.frameworks} is not one")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    describe_machine()
    if options.frameworks:
        for name in FRAMEWORKS:
            time_script(name, CASES[name].program, os.path.abspath(python), options.rounds)
    else:
        time_functions()
        time_script("plain DDP script", PLAIN_SCRIPT, python, options.rounds)


if __name__ == "__main__":
    main()
