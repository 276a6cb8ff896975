"""The project's solution under torchrun, against one device's losses."""

import contextlib
import importlib
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import SkipTest

import torch

from mplearn import launch
from mplearn.course.project.losses import printed_losses
from mplearn.course.project.milestones import STEPS, LaunchPlan
from mplearn.course.project.sources import SCRIPT, solution_folder
from mplearn.course.project.workload import TinyWorkload
from mplearn.selftest.ranks import Expectation

# The trainer takes the GPU with the number LOCAL_RANK if it sees any, and knows no other way.
_STARTER = """
import os, runpy, sys

from mplearn.launch.backends import allow_shared_gpus

_, backend, *sys.argv = sys.argv
if backend == "nccl":
    allow_shared_gpus(int(os.environ["LOCAL_WORLD_SIZE"]))
else:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_solution(script: str, ranks: int, flags: list[Any], backend: str, seconds: float) -> str:
    """What it prints."""
    path = solution_folder() / script
    if backend == "sim":
        with contextlib.redirect_stdout(io.StringIO()) as output:
            launch.run_script(path, ranks, flags, timeout=seconds, strict=True)
        return output.getvalue()
    with tempfile.TemporaryDirectory(prefix="mplearn-") as folder:
        (starter := Path(folder, "starter.py")).write_text(_STARTER)
        arguments = [backend, path, *flags]
        return "".join(launch.torchrun(starter, ranks, arguments, backend, seconds, share_gpu=True))


def trainer(
    layout: LaunchPlan, backend: str, seconds: float, script: str = SCRIPT
) -> Iterator[Expectation]:
    try:
        importlib.import_module("safetensors")
    except ImportError:
        raise SkipTest("it needs safetensors") from None
    with tempfile.TemporaryDirectory(prefix="mplearn-") as folder:
        workload = TinyWorkload(layout, 0, Path(folder))
        flags = [*workload.flags(STEPS), *layout.layout_flags]
        printed = printed_losses(run_solution(script, layout.ranks, flags, backend, seconds))
    found = torch.tensor([loss for losses in printed.values() for loss in losses])
    expected = torch.tensor(workload.train(range(1, STEPS + 1))[0])
    yield Expectation("the losses", found, expected, 1e-4)
