import json
from dataclasses import asdict
from typing import Annotated

import typer


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> int:
    """Try what this machine can run, and say why not the rest. Exits with 1 if something is broken."""
    from mplearn.launch.doctor import examine

    examinations = []
    for examination in examine():
        examinations.append(examination)
        if not as_json:
            print(f"{examination.name:10} {examination.status:12} {examination.detail}", flush=True)
    if as_json:
        print(json.dumps({"checks": [asdict(examination) for examination in examinations]}))
    return int(any(examination.status == "broken" for examination in examinations))
