"""What a test is, and how a rank goes through many of them.

A test yields what it found and does not assert it. So a wrong value leaves the ranks in step, and
they can go on to the next test.
"""

import json
import os
import pickle
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import SkipTest

import torch
import torch.distributed as dist
from torch import Tensor

from mplearn.launch.scripts import device
from mplearn.simulator.rank import is_simulated

TESTS_FILE = "tests.pickle"


class Expectation(NamedTuple):
    what: str
    got: Any
    expected: Any
    tolerance: float = 1e-9  # for tensors, as a fraction of the largest expected value

    def fault(self) -> str | None:
        what, got, expected, tolerance = self
        if not isinstance(expected, Tensor):
            return None if got == expected else f"{what}: got {got!r:.80}, not {expected!r:.80}"
        if got.shape != expected.shape:
            return f"{what}: got the shape {list(got.shape)}, not {list(expected.shape)}"
        got, expected = (x.detach().cpu().double() for x in (got, expected))
        error = float((got - expected).abs().max() / expected.abs().max().clamp(min=1e-30))
        return None if error <= tolerance else f"{what}: off by {error:.1e}, over {tolerance:g}"


@dataclass(frozen=True)
class SelfTest:
    """`function` may raise `SkipTest`, if it does so on every rank."""

    name: str
    ranks: int
    function: Callable[..., Iterable[Expectation]]
    launches: bool = False  # it does not run on a rank, but takes the backend and the seconds left


def attempt(test: SelfTest, *arguments: object) -> dict[str, Any]:
    """Run it here. An exception is not caught."""
    began = time.monotonic()
    try:
        faults = [fault for each in test.function(*arguments) if (fault := each.fault())]
        status, detail = "failed" if faults else "passed", "\n".join(faults)
    except SkipTest as reason:
        status, detail = "skipped", str(reason)
    return {"status": status, "seconds": time.monotonic() - began, "detail": detail}


def on_real_gpu() -> bool:
    return device().type == "cuda" and not is_simulated()


def be_a_rank(folder: str, backend: str) -> None:
    """Start as an ordinary torchrun script does. Write a line after the start, and after each test."""
    tests = pickle.loads(Path(folder, TESTS_FILE).read_bytes())
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    if backend == "gloo":
        dist.init_process_group("gloo")
    else:
        gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(gpu)
        dist.init_process_group("nccl", device_id=gpu)
    log = Path(folder, f"{dist.get_rank()}.jsonl")

    def write(result: dict[str, Any]) -> None:
        if backend != "gloo":
            torch.cuda.synchronize()  # a hang on the GPU belongs to the test that queued it
        with log.open("a") as file:
            print(json.dumps(result | {"ended": time.monotonic()}), file=file)
        dist.barrier()

    dist.barrier()
    write({"status": "passed", "seconds": 0.0, "detail": ""})
    for test in tests:
        torch.manual_seed(0)
        write(attempt(test))
    dist.destroy_process_group()
