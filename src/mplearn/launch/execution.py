"""Carry out a run whose arguments have been checked."""

import functools
import re
import sys
import tempfile
import unittest
from dataclasses import replace
from pathlib import Path

import torch

from mplearn.errors import Error, RankError, UsageError
from mplearn.launch import serialization
from mplearn.launch.known_answers import try_calls, wrong_values
from mplearn.launch.processes import run_on_processes
from mplearn.launch.result import Run
from mplearn.layout import Cluster
from mplearn.performance.fitting import memory_hazards
from mplearn.simulator.options import RunOptions
from mplearn.simulator.rank import is_simulated
from mplearn.simulator.simulation import RawRun, simulate
from mplearn.torch_internals import versions
from mplearn.tracing.hazards import merge
from mplearn.tracing.watchdog import Timeouts

_SKIP = re.compile(r"^(?:Skipped|unittest\.case\.SkipTest): (.*)", re.MULTILINE)


def execute(pickled: serialization.PickledCall, options: RunOptions) -> Run:
    try:
        results, trace, hazards, usage, forgotten = _outcome(pickled.data, options)
    except RankError as error:
        if error.exception in ("Skipped", "SkipTest"):  # pytest and unittest both honour this
            raise unittest.SkipTest(*_SKIP.findall(error.traceback)[-1:]) from None
        raise
    if not options.own_group:  # a function must work on both backends
        hazards = [replace(hazard, asked=None) for hazard in hazards]
    if options.hardware:
        hazards = [*hazards, *memory_hazards(usage, options.hardware)]
    return Run(
        [pickled.open_result(result) for result in results],
        trace,
        merge(hazards),
        options.backend,
        options.cluster.nodes,
        usage or None,
        forgotten=forgotten,
    )


def _outcome(pickled: bytes, options: RunOptions) -> RawRun:
    if options.measure and options.values is not True and options.scratch is None:
        return _with_shortcuts(pickled, options)
    if options.backend == "sim":
        _check_simulator()
        if not options.processes:
            return simulate(functools.partial(serialization.call, pickled), options)
    return run_on_processes(pickled, options)


def _with_shortcuts(pickled: bytes, options: RunOptions) -> RawRun:
    """For a measured run that may drop its values."""
    try:
        with tempfile.TemporaryDirectory(prefix="mplearn-") as folder:
            Path(folder, "start").touch()  # its time tells the user's files from the run's
            outcome = _outcome(pickled, replace(options, scratch=folder))
    except Error as error:
        would_recur = isinstance(error, RankError) and error.exception in ("", "NeedsValues")
        if would_recur or not (options.mirroring and options.mirroring.was_tried):
            raise
        print(
            "mplearn: two ranks alone could not finish. Starting again with all.", file=sys.stderr
        )
        return _with_shortcuts(pickled, replace(options, mirroring=None))
    usage = list(outcome.usage)
    for rank, used in enumerate(usage):
        if used._shortcuts and used._shortcuts.mirrors is not None:
            usage[rank] = replace(usage[used._shortcuts.mirrors], _shortcuts=used._shortcuts)
    return outcome._replace(usage=usage)


def _check_simulator() -> None:
    """On a torch that the simulator was not tested with, try it before trusting it."""
    if is_simulated():
        raise UsageError("A rank cannot start a simulation of its own. Call it outside the ranks.")
    if not versions.is_tested() and (problem := _simulators_problem()):
        raise Error(
            f"The simulator fails its self-check on torch {torch.__version__} ({problem}). It is "
            f'tested on {", ".join(versions.TESTED)}. Install one of those, or use backend="gloo".'
        )


@functools.cache
def _simulators_problem() -> str:
    try:
        results, _, hazards, *_ = simulate(try_calls, RunOptions(Cluster(3), Timeouts(60)))
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().splitlines()[-1:]}"
    return " ".join([*wrong_values(results), *(hazard.message for hazard in hazards)])
