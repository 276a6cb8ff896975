"""`mplearn.run` and `mplearn.run_script`: one program on many ranks, on any backend."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mplearn.errors import UsageError
from mplearn.launch.backends import MAX_PROCESSES, check_world_size, choose_backend, gpu_count
from mplearn.launch.capacity import free_memory
from mplearn.launch.changed_globals import changed_globals
from mplearn.launch.children import start_server
from mplearn.launch.script_runner import check_script, execute_module, execute_script
from mplearn.launch.survey import Survey
from mplearn.layout import Cluster
from mplearn.performance.hardware import Hardware, resolve
from mplearn.simulator.options import RunOptions
from mplearn.tracing.hazard_kinds import known_kinds
from mplearn.tracing.watchdog import Timeouts

if TYPE_CHECKING:
    from mplearn.launch.result import Run
    from mplearn.tracing.watches import Watch

DEFAULT_TIMEOUT = 60.0
DEFAULT_STEPS = 2  # the second is the first to have the optimizer's state from its start
_BYTES_PER_PROCESS = 250 * 10**6  # about what a rank takes to import a framework


def run(
    fn: Callable[..., Any],
    world_size: int,
    args: Sequence[Any] = (),
    backend: str = "sim",
    timeout: float | None = DEFAULT_TIMEOUT,
    *,
    nodes: int = 1,
    gpus: bool | int = False,
    measure: bool = False,
    seed: int = 0,
    share_gpu: bool = False,
    trace: bool = True,
    processes: bool | None = None,
    watch: bool = True,
    recent_calls: int | None = None,
    hardware: str | os.PathLike[str] | Hardware | None = None,
    values: bool = True,
) -> Run:
    """Call `fn(*args)` on `world_size` ranks, each with the default process group ready.

    Every rank works on its own copy of `fn`, of the globals that it uses and of `args`.

    backend: "sim" (in this process), "gloo" or "nccl" (new processes), or "auto" (NCCL if there
        are enough GPUs, else gloo).
    timeout: seconds for the whole run, or None for no limit.
    nodes: pretend that the ranks lie on so many machines, which sets LOCAL_RANK.
    gpus: simulate GPUs and check every tensor's device: True for one a rank, or how many a node.
        On the simulator and on gloo.
    measure: count FLOPs and memory, for `Run.usage` and `Run.timeline`. Simulator only.
    seed: rank r's random generators start from `seed + r`, on every backend.
    share_gpu: let NCCL ranks share GPUs. For correctness only: timings mean nothing.
    trace: False is for timing real ranks. Hangs then get no diagnosis.
    processes: whether each simulated rank is a process or a thread. By default it is a process if
        the function uses an installed package, or anything else that threads would share.
    watch: look for hazards in optimizer steps, data and files too, if the ranks are simulated.
    recent_calls: keep only each rank's last calls in `Run.trace`: between so many and twice as
        many. Memory then stays flat over a long run, and the hazards are the same.
    hardware: measure the run for "t4", "a100", "h100", a `Hardware` or a JSON file of one. A peak
        that does not fit is then a hazard.
    values: False skips the kernels of large tensors, in a measured run with simulated GPUs.

    Raises `DeadlockError`, `MismatchError` or `RankError` if the run fails.
    """
    if not callable(fn):
        raise UsageError(f"Pass run the function itself, as in run(step, 2), not {fn!r:.60}.")
    if not isinstance(args, tuple | list):
        raise UsageError(f"args must be a tuple, as in args=(x,), not a {type(args).__name__}.")
    cluster = _cluster(world_size, nodes, gpus, backend)
    limits, folders = Timeouts(timeout), _folders(fn)
    options = RunOptions(cluster, limits, backend, seed, measure, share_gpu, folders, trace=trace)
    options = _checked(_measured(replace(options, recent_calls=recent_calls), hardware, values))

    from mplearn.launch.execution import execute  # only now, since torch takes seconds to import
    from mplearn.launch.serialization import PickledCall
    from mplearn.simulator.sharing import changes_noticed

    pickled = PickledCall(fn, args)
    survey = Survey.of_objects([fn, *pickled.code], folders)
    options = _watched(_fitted(options, survey, processes), watch)
    if options.backend == "sim" and options.processes and survey.packages and survey.installed:
        _remark_once(
            f"the function {survey.reason}, so each rank is a process that imports it anew. What "
            "you have set in that package here does not reach the ranks."
        )
    for name in changed_globals(survey.uses):
        _remark(
            f"{name} differs from its module's file. Each rank imports that file anew, and so does "
            "not see the change. Pass the value in args, or set it in the function."
        )
    with changes_noticed(survey.installed if world_size > 1 and not options.processes else ()):
        return execute(pickled, options)


def run_script(
    script: str | os.PathLike[str],
    world_size: int,
    args: Sequence[object] = (),
    backend: str = "sim",
    timeout: float | None = None,
    *,
    stall: float | None = DEFAULT_TIMEOUT,
    nodes: int = 1,
    gpus: bool | int = True,
    measure: bool = False,
    seed: int = 0,
    share_gpu: bool = False,
    strict: bool = False,
    ignore: Sequence[str] = (),
    module: bool = False,
    processes: bool | None = None,
    recent_calls: int | None = None,
    watch: bool = True,
    hardware: str | os.PathLike[str] | Hardware | None = None,
    values: bool | None = None,
    steps: int = DEFAULT_STEPS,
    all_ranks: bool = False,
    _watches: Sequence[Watch] = (),
) -> Run:
    """Run a script that was written for torchrun, and which calls `init_process_group` itself.

    `args` are its command-line arguments. `stall` is how many seconds may pass with no rank
    communicating. The rest are as in `run`, but GPUs are simulated unless `gpus` is False.

    strict: raise an `Error` if there is a hazard for a backend that the script asked for.
    ignore: kinds of hazard to leave out of `Run.hazards`.
    module: `script` is the name of a module, as after `python -m`.
    values: by default a measured run drops them if its tensors grow too large for this machine.
    steps: a run without values stops after so many optimizer steps. 0 is no limit.
    all_ranks: in a run without values, never let one rank stand in for others that are like it.
    """
    check_script(script, args, module)
    ignore = known_kinds(ignore)
    cluster = _cluster(world_size, nodes, gpus, backend)
    limits = Timeouts(timeout, stall)
    folders = [os.getcwd()] if module else [str(Path(script).resolve().parent), os.getcwd()]
    options = RunOptions(
        cluster, limits, backend, seed, measure, share_gpu, folders, own_group=True
    )
    options = _measured(replace(options, recent_calls=recent_calls, steps=steps), hardware, values)
    survey = Survey.of_script(os.fspath(script), module, folders)
    options = _fitted(replace(_checked(options), may_spawn=survey.may_spawn), survey, processes)

    from mplearn.launch.execution import execute
    from mplearn.launch.serialization import PickledCall
    from mplearn.simulator.mirroring import MirroringAllowed

    if options.measure and not all_ranks:
        options = replace(options, mirroring=MirroringAllowed())
    program = execute_module if module else execute_script
    pickled = PickledCall(program, (os.fspath(script), list(map(str, args))))
    return execute(pickled, _watched(replace(options, watches=_watches), watch))._judged(
        strict, ignore
    )


def _cluster(world_size: int, nodes: int, gpus: bool | int, backend: str) -> Cluster:
    check_world_size(world_size, simulated=backend == "sim")
    cluster = Cluster(world_size, nodes)
    if backend not in ("sim", "gloo"):  # these have the GPUs that the machine has
        return cluster
    cluster = replace(
        cluster, gpus=cluster.ranks_per_node * gpus if isinstance(gpus, bool) else gpus
    )
    if 0 < cluster.gpus < cluster.ranks_per_node:
        raise UsageError(
            f"{cluster.ranks_per_node} ranks on a node need a GPU each, not {cluster.gpus} in all. "
            "Simulate more GPUs or more nodes."
        )
    return cluster


def _measured(
    options: RunOptions, hardware: str | os.PathLike[str] | Hardware | None, values: bool | None
) -> RunOptions:
    measure = options.measure or hardware is not None
    if values is not None and not isinstance(values, bool):
        raise UsageError(f"values must be True, False or None, not {values!r:.40}.")
    if values is False and not (measure and options.cluster.gpus):
        raise UsageError(
            "Only a measured run with simulated GPUs can do without values. "
            + (
                "Pass gpus=True, or leave out --gpus 0."
                if measure
                else "Add --measure (measure=True)."
            )
        )
    if not isinstance(options.steps, int) or options.steps < 0:
        raise UsageError(f"steps must be a whole number from 0, not {options.steps!r:.40}.")
    gpu = None if hardware is None else resolve(hardware)
    return replace(options, measure=measure, hardware=gpu, values=values)


def _checked(options: RunOptions) -> RunOptions:
    """With the backend that will run."""
    cluster, measure = options.cluster, options.measure
    if not isinstance(options.seed, int) or not 0 <= options.seed < 2**31:
        raise UsageError(f"seed must be a whole number from 0 to 2**31 - 1, not {options.seed!r}.")
    backend, remark = choose_backend(options.backend, cluster.world_size, options.share_gpu)
    if measure and backend != "sim":
        raise UsageError("Only the simulator measures FLOPs and memory. Use the backend sim.")
    if measure and not options.trace:
        raise UsageError("A measured run needs its trace. Leave out trace=False.")
    if (recent := options.recent_calls) is not None:
        if not isinstance(recent, int) or recent < 1:
            raise UsageError(f"recent_calls must be None or a whole number from 1, not {recent!r}.")
        if measure:
            raise UsageError("A measured run needs its whole trace. Leave out recent_calls.")
    if cluster.nodes > 1 and backend == "nccl":
        raise UsageError(
            "One machine's GPUs cannot pretend to be on several nodes. Use sim or gloo."
        )
    if remark:
        _remark(remark)
    return replace(options, backend=backend)


def _fitted(options: RunOptions, survey: Survey, processes: bool | None) -> RunOptions:
    """With what this program needs."""
    in_processes = options.backend != "sim" or _needs_processes(processes, survey, options)
    if in_processes:
        start_server(["mplearn.launch.worker"])  # which imports torch while this process does
    if options.backend == "gloo" and options.cluster.gpus and gpu_count():  # gloo can use real ones
        options = replace(options, cluster=replace(options.cluster, gpus=0))
    return replace(
        options,
        processes=in_processes,
        may_share=bool(survey.installed or survey.reason),
        counts_memory=survey.may_ask_for_memory,
        finds_races=survey.may_make_streams,
    )


def _watched(options: RunOptions, watch: bool) -> RunOptions:
    from mplearn.watching.standard import standard_watches

    is_simulated = options.backend == "sim"
    if not (watch and (is_simulated or options.cluster.gpus)):
        return options
    standard = standard_watches(options.processes or not is_simulated)
    return replace(options, watches=[*options.watches, *standard])


def _needs_processes(asked: bool | None, survey: Survey, options: RunOptions) -> bool:
    ranks = options.cluster.world_size
    if asked and ranks > MAX_PROCESSES:
        raise UsageError(f"At most {MAX_PROCESSES} ranks can have a process each, not {ranks}.")
    if asked is not None or survey.reason is None:
        return bool(asked)
    room = min(MAX_PROCESSES, max(2, free_memory() // _BYTES_PER_PROCESS))
    if ranks > room:
        _remark(
            f"the program {survey.reason}, so each rank should be a process, but there is room for "
            f"only {room}. These {ranks} ranks are threads, which share installed packages, so "
            f"results may be wrong. Use at most {room} ranks."
        )
    return ranks <= room


def _remark(text: str) -> None:
    print(f"mplearn: {text}", file=sys.stderr)


_remark_once = functools.cache(_remark)


def _folders(fn: Callable[..., Any]) -> list[str]:
    """Where the program's own modules lie: beside the notebook, the script or the function."""
    folders = [os.getcwd()]
    package = (getattr(fn, "__module__", None) or "").partition(".")[0]
    for name in ("__main__", package):
        if file := getattr(sys.modules.get(name), "__file__", None):
            folders.append(os.path.dirname(file))
    return folders
