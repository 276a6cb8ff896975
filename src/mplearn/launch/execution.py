"""Carry out a run whose arguments have been checked."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mplearn.launch import serialization
from mplearn.launch.processes import run_on_processes
from mplearn.launch.result import Run
from mplearn.launch.self_check import check_simulator
from mplearn.performance.meter import Meter
from mplearn.simulator import RunSetup, simulate
from mplearn.tracing import Hazard
from mplearn.tracing.hazards import merge
from mplearn.tracing.ordering import ordering_hazards


def execute(
    fn: Callable[..., Any],
    args: Sequence[Any],
    setup: RunSetup,
    backend: str,
    measure: bool,
    share_gpu: bool,
) -> Run:
    cluster = setup.cluster
    pickled = serialization.PickledCall(fn, args)
    meters = [Meter() for _ in range(cluster.world_size)] if measure else []
    hazards: list[Hazard] = []
    if backend == "sim":
        check_simulator()
        program = functools.partial(serialization.call, pickled.data)
        results, trace, hazards = simulate(program, replace(setup, meters=meters))
    else:
        results, trace = run_on_processes(pickled, setup, backend, share_gpu)
    return Run(
        [pickled.open_result(result) for result in results],
        trace,
        merge([*hazards, *ordering_hazards(trace)]),
        backend,
        cluster.nodes,
        [meter.usage() for meter in meters] or None,
    )
