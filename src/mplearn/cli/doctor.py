import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from mplearn.errors import UsageError


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Test all of mplearn on NCCL, in under 8 minutes.")
    ] = False,
    backend: Annotated[
        str | None, typer.Option(help="With --gpu: gloo or sim rehearses with no GPU.")
    ] = None,
    only: Annotated[
        str | None, typer.Option(help="With --gpu: run the tests whose names contain this text.")
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(help="With --gpu: then skip the other tests.", show_default="330"),
    ] = None,
) -> int:
    """Try what this machine can run, and say why not the rest. Exits with 1 if something is broken."""
    flags = {"backend": backend, "only": only, "seconds": seconds}
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    if gpu:
        from mplearn.selftest.command import self_test

        return self_test(**given, as_json=as_json)
    if given:
        raise UsageError(f"--{next(iter(given))} is for the GPU tests. Add --gpu, or leave it out.")
    from mplearn.launch.doctor import examine

    examinations = []
    for examination in examine():
        examinations.append(examination)
        if not as_json:
            print(f"{examination.name:10} {examination.status:12} {examination.detail}", flush=True)
    if as_json:
        print(json.dumps({"checks": [asdict(examination) for examination in examinations]}))
    return int(any(examination.status == "broken" for examination in examinations))
