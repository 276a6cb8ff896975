"""Lesson 14's exercises."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatch
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from mplearn.checking import Budget, Case, Finding
from mplearn.checking.comparing import Experiment, Setting
from mplearn.checking.report import InterfaceError
from mplearn.checking.running.ranks import a_module
from mplearn.course.advice import Advice, Fix, backward_calls, raised
from mplearn.course.exercise import GROUPS, Exercise, random_tensor
from mplearn.course.exercises import off_limits
from mplearn.course.exercises.costs import largest_share, ring_all_reduce_bytes, tp_budget
from mplearn.launch import device
from mplearn.models import GatedMLP

_BATCH, _SEQUENCE = 2, 7
_FEATURES, _HIDDEN = 13, 23


def _apply_plan(answer: Any, block: nn.Module, group: dist.ProcessGroup) -> nn.Module:
    plan = answer()
    if not isinstance(plan, dict):
        raise InterfaceError(f"Return a dict from module names to styles, not {plan!r:.60}.")
    names = [name for name, _ in block.named_modules() if name]
    for key, style in plan.items():
        # torch would only warn, and leave the layer whole.
        if not any(_matches(str(key), name) for name in names):
            said = f"The block has no {key!r}. Its modules are {', '.join(names)}."
            raise InterfaceError(said, cause="plan_names_no_module")
        if not isinstance(style, ParallelStyle):
            raise InterfaceError(
                f"{key!r} needs a style, such as ColwiseParallel() with its brackets, not "
                f"{style!r:.60}."
            )
    return parallelize_module(block, DeviceMesh.from_group(group, device().type), plan)


def _matches(pattern: str, name: str) -> bool:
    return pattern.count(".") == name.count(".") and fnmatch(name, pattern)


@contextlib.contextmanager
def _no_shape_log() -> Iterator[None]:
    """torch logs a long traceback before it raises for unequal shapes. The report says it better."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _dtensor_plan(answer: Any, setting: Setting) -> Iterator[Case]:
    parts = OrderedDict(norm=nn.LayerNorm(_FEATURES), mlp=GatedMLP(_FEATURES, _HIDDEN))
    x = random_tensor(_BATCH, _SEQUENCE, _FEATURES, setting=setting)
    shard = functools.partial(_apply_plan, answer)
    experiment = Experiment(nn.Sequential(parts), shard, x, off_limits=off_limits.OUR_LAYERS)
    for members in GROUPS:
        n = len(members)
        held = (3 * _FEATURES + 2) * largest_share(_HIDDEN, n) + 3 * _FEATURES
        held += n  # the mesh keeps its ranks in a tensor
        with _no_shape_log():
            case = experiment.run(members, setting, tp_budget(n, x.numel(), x.numel(), held))
        yield case


def _plan_mistake(case: Case, lead: Finding) -> Iterator[Advice]:
    if raised(lead, "mixed torch.Tensor and DTensor"):
        yield Advice(
            "One operation gets a DTensor and a plain tensor. gate and up must hand on the same "
            "kind, since their outputs are multiplied, and a layer that is given a DTensor needs a "
            "style of its own.",
            cause="dtensor_mixed_with_tensor",
        )
    if raised(lead, "reduction dim"):
        yield Advice(
            f"down has misjudged the width of its input, which is {_HIDDEN} and does not divide. "
            "Given a plain piece, a style assumes that all the pieces are as large as this one. "
            "Only a DTensor knows the whole size: see `use_local_output`.",
            cause="assumes_equal_shards",
        )
    if lead.cause == "wrong_shape":
        yield Advice(
            "The block's output is still in pieces. Which style takes sharded features, and gives a "
            "replicated result?",
            cause="output_left_sharded",
        )
    if lead.tensor == "sent backward" and backward_calls(case) == ["all_reduce"] * 2:
        yield Advice(
            "The values are right, but backward has two all-reduces. gate and up each make a "
            "DTensor of x, and each sums its gradient there. Make it once, where x enters `mlp`.",
            cause="all_reduce_per_branch",
        )
    gathers = any(case.trace.select(kind="all_gather"))
    if lead.kind in ("too_much_communication", "too_much_memory") and gathers:
        yield Advice(
            "DTensor gathers whatever does not have the placement that the next layer asks for. "
            "Leave the hidden features sharded, from gate and up into down.",
            cause="needless_all_gather",
        )
    if lead.kind == "too_much_memory":
        yield Advice("A layer that has no style in the plan stays whole. All three need one.")


class _Pooler(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.out = nn.Linear(_FEATURES, 5)

    def forward(self, x: Tensor) -> Tensor:
        rates = 0.5 ** torch.arange(_FEATURES, dtype=x.dtype, device=x.device)
        positions = torch.arange(x.size(1), device=x.device)
        return self.out(torch.tanh(x + torch.sin(positions[:, None] * rates)).mean(1))


def _repair_devices(answer: Any, setting: Setting) -> Iterator[Case]:
    x = random_tensor(_BATCH, _SEQUENCE, _FEATURES, setting=setting)

    def shard(full: nn.Module, group: dist.ProcessGroup) -> nn.Module:
        return a_module(answer(full.cpu(), group)).to(device())  # built first, and then moved

    experiment = Experiment(_Pooler(), shard, x, input=Shard(1), off_limits=off_limits.LAYERS)

    def run(members: tuple[int, ...], setting: Setting, where: str) -> Case:
        n = len(members)
        sent = ring_all_reduce_bytes(n + _BATCH * _FEATURES, n)
        return experiment.run(members, setting, Budget(forward_bytes=sent, backward_bytes=0), where)

    simulated_gpus = replace(setting.simulated(), gpus=True)
    for members in GROUPS:
        yield run(members, simulated_gpus, " with GPUs")
    yield run(GROUPS[0], setting, " on NCCL" if setting.backend == "nccl" else " without GPUs")


def _placement_mistake(case: Case, lead: Finding) -> Iterator[Advice]:
    if case.label.endswith("without GPUs") and "cuda" in lead.advice.lower():
        fix = 'Do not name "cuda". Take the device from x, and the code runs anywhere.'
        yield Fix(fix, cause="hard_coded_device")
    if lead.kind != "hazard":
        return
    if "torch.arange(full" in lead.advice and "self.rates =" in lead.advice:
        yield Fix(
            "The module is built on the CPU and moved afterwards. `.to(device)` moves parameters "
            "and registered buffers, and leaves a plain attribute behind.",
            cause="unregistered_buffer",
        )
    if "another on cuda:" in " ".join(lead.advice.split()):
        fix = "Each rank has its own GPU, so do not name one by number. Take x's device."
        yield Fix(fix, cause="hard_coded_device")


EXERCISES = [
    Exercise("dtensor_plan", "block_plan", _dtensor_plan, [_plan_mistake]).with_hints(
        "You sharded this MLP by hand in lesson 04. Which layers were column layers, which was "
        "the row layer, and where did the one `copy_to_group` go?",
        "Uneven pieces must stay DTensors between the layers. And backward all-reduces wherever "
        "a plain replicated tensor became a DTensor, so let that happen only once.",
        "Four entries. One for `mlp` itself prepares its input as a replicated DTensor. gate "
        "and up are column layers that do not unwrap their outputs, and down is a row layer.",
    ),
    Exercise("repair_devices", "ShardedPooler", _repair_devices, [_placement_mistake]).with_hints(
        "Find each line that makes a tensor from nothing. On which device does it land?",
        "Forward has a neighbour to take the device from. `__init__` has none, because the "
        "module is moved only later. What does `.to(device)` move?",
        "Make the lengths and the range of positions on x's device, and register the rates as "
        "a buffer.",
    ),
]
