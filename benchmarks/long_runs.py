"""Whether memory stays flat over a long `mplearn run`.

python benchmarks/long_runs.py [--steps 3000] [--how threads processes gloo] [--methods ddp ...]

This file is also the training script. Rank 0 reads the resident memory of its own process and of the
one that owns the run, after half of the steps and after all of them. It needs Linux, for /proc.
"""

from __future__ import annotations

import argparse
import gc
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

RANKS, WIDTH, ROWS = 2, 8, 4
RECENT_CALLS = 1000  # as `mplearn run` has it


def layers() -> nn.Sequential:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)).cuda()


def batch() -> torch.Tensor:
    return torch.randn(ROWS, WIDTH, device="cuda")


def ddp() -> tuple[nn.Module, Callable[[], object]]:
    model = nn.parallel.DistributedDataParallel(layers())

    def step() -> None:
        loss = model(batch()).square().mean()
        loss.backward()
        dist.all_reduce(loss.detach())

    return model, step


def fsdp2() -> tuple[nn.Module, Callable[[], object]]:
    from torch.distributed.fsdp import fully_shard

    model = layers()
    for module in (*model, model):
        fully_shard(module)
    return model, lambda: model(batch()).square().mean().backward()


def pipeline() -> tuple[nn.Module, Callable[[], object]]:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, model = dist.get_rank(), layers()
    stage = PipelineStage(model, rank, RANKS, torch.device("cuda", rank))
    schedule = Schedule1F1B(stage, RANKS, nn.functional.mse_loss)
    return model, lambda: schedule.step(target=batch()) if rank else schedule.step(batch())


METHODS = {method.__name__: method for method in (ddp, fsdp2, pipeline)}


def resident_bytes(process: int | str) -> int:
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def train(method: str, steps: int, owner: str, report: str) -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model, step = METHODS[method]()
    optimizer, readings = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(2):
        for _ in range(steps // 2):
            step()
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        readings += [resident_bytes(owner), resident_bytes("self")]
    if dist.get_rank() == 0:
        Path(report).write_text(" ".join(map(str, readings)))
    dist.destroy_process_group()


def measure(method: str, how: str, steps: int, recent_calls: int | None) -> None:
    import mplearn

    with tempfile.NamedTemporaryFile("r") as report:
        arguments = ["--train", method, steps, os.getpid(), report.name]
        backend = "gloo" if how == "gloo" else "sim"
        options = {"processes": how != "threads", "recent_calls": recent_calls}
        run = mplearn.run_script(__file__, RANKS, arguments, backend, **options)
        owner, rank, owner_later, rank_later = map(int, report.read().split())
    print(
        f"{method}, {how}: the owner grew by {(owner_later - owner) / 1e6:.1f} MB and rank 0 by "
        f"{(rank_later - rank) / 1e6:.1f} MB in the last {steps // 2} steps. {run.summary()}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    ways = ["threads", "processes", "gloo"]
    parser.add_argument("--how", nargs="+", choices=ways, default=ways)
    parser.add_argument("--whole-trace", action="store_true", help="keep every call, to compare")
    flags = parser.parse_args()
    for how in flags.how:
        for method in flags.methods:
            measure(method, how, flags.steps, None if flags.whole_trace else RECENT_CALLS)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(sys.argv[2], int(sys.argv[3]), *sys.argv[4:])
    else:
        main()
