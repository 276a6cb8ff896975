"""Predict a point of a profile from one step on `meta` tensors, which costs the same at any width."""

from __future__ import annotations

import contextlib
import math
from dataclasses import asdict, replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mplearn.launch import run
from mplearn.performance import Hardware, restart_measuring
from mplearn.performance.meter import current_meter
from mplearn.profiling.profiles import Row
from mplearn.profiling.sweeps import GPUS_PER_NODE, Point
from mplearn.profiling.workloads import Workload


def simulate(point: Point, gpu: Hardware, timeout: float) -> Row:
    """A GPT's layers are alike, so runs with one layer and with two give its figures at any depth."""
    if (layers := point.layers or 1) <= 2:
        figures = figures_of(point, gpu, timeout)
    else:
        one, two = (figures_of(replace(point, layers=n), gpu, timeout) for n in (1, 2))
        figures = {name: one[name] + (layers - 1) * (two[name] - one[name]) for name in one}
    peak = max(figures.pop("early_peak"), figures.pop("late_peak"))
    return Row(
        **asdict(point),
        **figures,
        peak_bytes=peak,
        time_source="predicted",
        memory_source="counted",
        backend="sim",
        hardware=gpu.name,
        nodes=_nodes(point.ranks),
    )


def figures_of(point: Point, gpu: Hardware, timeout: float) -> dict[str, Any]:
    """Each of these grows by a fixed amount for each layer.

    The peak does not, since it comes early in backward if activations outweigh gradients, and late
    if not. So it is found twice: up to the end of the last layer's backward, and from the start of
    the first layer's.
    """
    nodes = _nodes(point.ranks)
    done = run(_step, point.ranks, (point, gpu), timeout=timeout, nodes=nodes, measure=True)
    timeline = done.timeline(gpu)
    forward = max(span.end for spans in timeline.spans for span in spans if span.phase == "forward")
    return {
        **{name: max(found[name] for found in done.results) for name in done.results[0]},
        "forward_seconds": forward,
        "backward_seconds": timeline.seconds - forward,
        "forward_sent_bytes": max(done.trace.select(phase="forward").sent_bytes()),
        "backward_sent_bytes": max(done.trace.select(phase="backward").sent_bytes()),
    }


def _nodes(ranks: int) -> int:
    return next(k for k in range(math.ceil(ranks / GPUS_PER_NODE), ranks + 1) if ranks % k == 0)


def _step(point: Point, gpu: Hardware) -> dict[str, int]:
    work, meter = Workload(point, torch.device("meta")), current_meter()
    assert meter is not None
    marks: dict[str, int] = {}

    def mark_in_backward(name: str, x: torch.Tensor) -> None:
        x.register_hook(lambda _: marks.update({name: len(meter.usage().live_bytes)}))

    if point.layers:
        layers: Any = work.module.get_submodule("transformer.layers")
        layers[-1].register_forward_pre_hook(lambda _, given: mark_in_backward("early", given[0]))
        layers[0].register_forward_hook(lambda _, given, output: mark_in_backward("late", output))
    restart_measuring()
    fused = point.dtype in gpu.fused_attention
    with contextlib.nullcontext() if fused else sdpa_kernel(SDPBackend.MATH):
        work.backward(work.forward())
    live = meter.usage().live_bytes
    return {
        "parameters_per_rank": work.parameters,
        "parameters": work.whole_parameters,
        "early_peak": max(live[: marks.get("early")]),
        "late_peak": max(live[marks.get("late") :]),
    }
