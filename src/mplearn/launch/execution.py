"""Carry out a run whose arguments have been checked."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mplearn.errors import Error
from mplearn.launch import serialization
from mplearn.launch.known_answers import try_calls, wrong_values
from mplearn.launch.processes import run_on_processes
from mplearn.launch.result import Run
from mplearn.layout import Cluster
from mplearn.performance.meter import Meter
from mplearn.simulator.options import RunOptions
from mplearn.simulator.simulation import is_simulated, simulate
from mplearn.torch_internals import versions
from mplearn.tracing import Hazard
from mplearn.tracing.ordering import all_hazards
from mplearn.tracing.watchdog import Timeouts


def execute(fn: Callable[..., Any], args: Sequence[Any], options: RunOptions) -> Run:
    pickled = serialization.PickledCall(fn, args)
    meters = [Meter() for _ in range(options.cluster.world_size)] if options.measure else []
    hazards: list[Hazard] = []
    if options.backend == "sim":
        _check_simulator()
        program = functools.partial(serialization.call, pickled.data)
        results, trace, hazards = simulate(program, options, meters)
    else:
        results, trace = run_on_processes(pickled.data, options)
    return Run(
        [pickled.open_result(result) for result in results],
        trace,
        all_hazards(hazards, trace, as_asked=options.own_group),
        options.backend,
        options.cluster.nodes,
        [meter.usage() for meter in meters] or None,
    )


def _check_simulator() -> None:
    """On a torch that the simulator was not tested with, try it before trusting it."""
    if not versions.is_tested() and not is_simulated() and (problem := _simulators_problem()):
        raise Error(
            f"The simulator fails its self-check on torch {torch.__version__} ({problem}). It is "
            f'tested on {", ".join(versions.TESTED)}. Install one of those, or use backend="gloo".'
        )


@functools.cache
def _simulators_problem() -> str:
    try:
        results, _, hazards = simulate(try_calls, RunOptions(Cluster(3), Timeouts(60)))
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().splitlines()[-1:]}"
    return " ".join([*wrong_values(results), *(hazard.message for hazard in hazards)])
