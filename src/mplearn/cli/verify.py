import json
from typing import Annotated

import typer


def verify(
    script: Annotated[
        str, typer.Argument(help="A training script written for torchrun.", show_default=False)
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The script's own.", show_default=False)
    ] = None,
    ranks: Annotated[
        int, typer.Option("--ranks", "-n", help="How many, on all nodes together.")
    ] = 2,
    nodes: Annotated[int, typer.Option(help="Pretend that the ranks lie on so many machines.")] = 1,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1, help="Stop after so many optimizer steps.", show_default="80 / ranks, or 10"
        ),
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar='"ARGUMENTS"',
            help="The script's arguments on one rank.",
            show_default="the same",
        ),
    ] = None,
    module: Annotated[
        bool, typer.Option("--module", "-m", help="SCRIPT is a module's name, as in python -m.")
    ] = False,
    stall: Annotated[
        float, typer.Option(help="Seconds that may pass with no communication; 0 for no limit.")
    ] = 60.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> int:
    """Check that a script computes on several ranks what it computes on one. Exits with 1 if not."""
    from mplearn.checking.verifying import command  # only now, since it imports torch

    verdict = command.verify(
        script,
        ranks,
        arguments or [],
        reference=reference,
        steps=steps,
        nodes=nodes,
        module=module,
        stall=stall or None,
    )
    print(json.dumps(verdict._as_json()) if as_json else verdict)
    return int(not verdict.passed)
