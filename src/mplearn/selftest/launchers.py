"""Tests that start their own ranks. Each takes the backend, and the seconds that it may take."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import SkipTest

import torch
import torch.distributed as dist
from torch import nn

from mplearn import launch
from mplearn.checking import compare
from mplearn.errors import DeadlockError, RankError
from mplearn.parallel import ParallelMLP
from mplearn.selftest import claims, library
from mplearn.selftest.ranks import Expectation

_HANG_SECONDS = 8.0
_SCRIPT = """
import mplearn
from mplearn.launch.known_answers import try_calls

with mplearn.process_group() as device:
    mplearn.print0("right:", all(try_calls().values()), "on", device.type)
"""


def torchrun_script(backend: str, seconds: float) -> Iterator[Expectation]:
    with tempfile.TemporaryDirectory(prefix="mplearn-") as folder:
        (script := Path(folder, "script.py")).write_text(_SCRIPT)
        if backend == "sim":
            yield Expectation(
                "the hazards", launch.run_script(script, 2, timeout=seconds).hazards, []
            )
            return
        output = launch.torchrun(script, 2, backend=backend, timeout=seconds, share_gpu=True)[0]
    found = [line for line in output.splitlines() if line.startswith("right:")]
    kind = "cuda" if backend == "nccl" else "cpu"
    yield Expectation("rank 0's output", found, [f"right: True on {kind}"])


def same_trace(backend: str, seconds: float) -> Iterator[Expectation]:
    real = launch.run(_calls_and_training, 2, **_options(backend, seconds))
    simulated = launch.run(_calls_and_training, 2, timeout=seconds)
    fields = "kind", "group", "shape", "dtype", "phase", "op", "root", "peer", "blocking"
    for rank, (events, expected) in enumerate(zip(real.trace, simulated.trace)):
        yield Expectation(f"the number of rank {rank}'s calls", len(events), len(expected))
        for a, b in zip(events, expected):
            for name in fields:
                what = f"the {name} of rank {rank}'s {a.call} at {a.location}"
                yield Expectation(what, getattr(a, name), getattr(b, name))


def exercise_check(backend: str, seconds: float) -> Iterator[Expectation]:
    mlp, x = nn.Sequential(nn.Linear(5, 11), nn.Tanh(), nn.Linear(11, 7)), torch.randn(6, 5)
    report = compare(mlp, ParallelMLP.from_sequential, x, [2], **_options(backend, seconds))
    yield Expectation("the findings", [each.message for each in report.findings], [])


def refusals(backend: str, seconds: float) -> Iterator[Expectation]:
    """With no trace, since mplearn itself would refuse one of these calls."""
    if backend == "sim":
        raise SkipTest("The simulator cannot test its own claims.")
    run = launch.run(lambda: [*claims.refusals()], 2, **_options(backend, seconds), trace=False)
    yield from run.results[0]


def unbuffered_send(backend: str, seconds: float) -> Iterator[Expectation]:
    """With no trace, mplearn cannot foresee the hang, so the backend itself has to show it."""
    with tempfile.TemporaryDirectory(prefix="mplearn-") as folder:
        options = _options(backend, _HANG_SECONDS)
        try:
            launch.run(_both_send_first, 2, (folder,), **options, trace=backend == "sim")
            outcome = "finishes"
        except (DeadlockError, RankError) as error:
            is_stuck = isinstance(error, DeadlockError) or "still running" in str(error)
            if not is_stuck or len(list(Path(folder).iterdir())) < 2:
                raise
            outcome = "hangs"
    yield Expectation("sending 64 MiB from both ends first", outcome, "hangs")


def _options(backend: str, seconds: float) -> dict[str, Any]:
    return {"backend": backend, "timeout": seconds, "share_gpu": True, "gpus": backend == "sim"}


def _calls_and_training() -> None:
    list(library.collectives())
    list(library.training(library.GPT, tp=2, sequence_parallel=True))


def _both_send_first(folder: str) -> None:
    rank, x = dist.get_rank(), torch.zeros(2**24, dtype=torch.float32, device=launch.device())
    for call in (dist.send, dist.recv) if rank == 0 else (dist.recv, dist.send):
        call(x[:4], 1 - rank)  # this connects both ways, so that only the order is left to hang
    x[0].item()  # the host waits for the GPU here
    Path(folder, str(rank)).touch()
    dist.send(x, 1 - rank)
    dist.recv(x, 1 - rank)
    x[0].item()
