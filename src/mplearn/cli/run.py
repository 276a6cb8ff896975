import sys
from pathlib import Path
from typing import Annotated

import typer

from mplearn.errors import UsageError
from mplearn.launch.running import DEFAULT_STEPS, run_script
from mplearn.performance.hardware import resolve

# Whatever follows the script's name belongs to the script.
SETTINGS = {"allow_interspersed_args": False}
_RECENT_CALLS = 1000  # for each rank


def run(
    script: Annotated[
        str, typer.Argument(help="A script written for torchrun.", show_default=False)
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The script's own.", show_default=False)
    ] = None,
    ranks: Annotated[
        int, typer.Option("--ranks", "-n", help="How many, on all nodes together.")
    ] = 2,
    module: Annotated[
        bool, typer.Option("--module", "-m", help="SCRIPT is a module's name, as in python -m.")
    ] = False,
    backend: Annotated[str, typer.Option(help="sim, gloo, nccl or auto.")] = "sim",
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 1 on a hazard for the script's backend.")
    ] = False,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND", help="Leave out this kind of hazard. Can be repeated."),
    ] = None,
    nodes: Annotated[int, typer.Option(help="Pretend that the ranks lie on so many machines.")] = 1,
    gpus: Annotated[
        int | None,
        typer.Option(help="Simulated GPUs a node; 0 for none.", show_default="one a rank"),
    ] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds for the whole run.")] = None,
    stall: Annotated[
        float, typer.Option(help="Seconds that may pass with no communication; 0 for no limit.")
    ] = 60.0,
    measure: Annotated[
        bool, typer.Option("--measure", help="Count FLOPs and memory, and predict the time.")
    ] = False,
    hardware: Annotated[
        str | None,
        typer.Option(help="Predict for t4, a100, h100 or a JSON file.", show_default="a100"),
    ] = None,
    values: Annotated[
        bool | None,
        typer.Option(
            "--values/--no-values",
            help="Whether a measured run computes its large tensors.",
            show_default="only if they are small enough",
        ),
    ] = None,
    steps: Annotated[
        int, typer.Option(help="Without values, stop after so many optimizer steps; 0 for never.")
    ] = DEFAULT_STEPS,
    all_ranks: Annotated[
        bool, typer.Option("--all-ranks", help="Without values, let no rank stand in for others.")
    ] = False,
    perfetto: Annotated[
        Path | None, typer.Option(help="Write the predicted timeline to this file.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Rank r's generators start from SEED + r.")] = 0,
    share_gpu: Annotated[
        bool, typer.Option("--share-gpu", help="Let NCCL ranks share GPUs (correctness only).")
    ] = False,
    processes: Annotated[
        bool | None,
        typer.Option(
            "--processes/--threads",
            help="What each simulated rank is.",
            show_default="a process if the script needs one",
        ),
    ] = None,
) -> int:
    """Run a torchrun script in the simulator, or on real processes, and explain what goes wrong."""
    if gpus is not None and backend not in ("sim", "gloo"):
        raise UsageError("--gpus simulates GPUs. Leave it out, or use --backend sim or gloo.")
    if perfetto and (
        perfetto.is_dir() or not perfetto.parent.is_dir() or perfetto.suffix != ".json"
    ):
        raise UsageError(f"--perfetto needs a .json file in a folder that exists, not {perfetto}.")
    target = resolve(hardware or "a100")
    measure = measure or bool(hardware or perfetto) or values is False
    done = run_script(
        script,
        ranks,
        arguments or [],
        backend,
        timeout,
        stall=stall or None,
        nodes=nodes,
        gpus=True if gpus is None else gpus,
        measure=measure,
        seed=seed,
        share_gpu=share_gpu,
        ignore=ignore or (),
        module=module,
        processes=processes,
        recent_calls=None if measure else _RECENT_CALLS,
        hardware=target if measure else None,
        values=values,
        steps=steps,
        all_ranks=all_ranks,
    )
    # On stderr, so that stdout is the script's alone.
    for hazard in done.hazards:
        title = "Note" if hazard._is_only_a_note else "Hazard"
        print(f"\n{title}: {hazard}\nKind: {hazard.kind}\n", file=sys.stderr)
    print(f"mplearn: {done.summary()}", file=sys.stderr)
    if done.usage:
        from mplearn.performance.fitting import describe_fit  # which imports torch

        timeline = done.timeline(target)
        fit = describe_fit(done.usage, target)
        print(*done._usage_lines(), repr(timeline), "", fit, sep="\n", file=sys.stderr)
        if perfetto:
            timeline.to_perfetto(perfetto)
    return int(strict and any(hazard.applies for hazard in done.hazards))
