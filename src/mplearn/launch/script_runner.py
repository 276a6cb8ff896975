"""Run a script on a rank, as `python script.py arguments...` would."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mplearn.errors import UsageError
from mplearn.wording import count


def check_script(script: str | os.PathLike[str], args: Sequence[object]) -> None:
    if not Path(script).is_file():
        raise UsageError(f"There is no script {os.fspath(script)!r} here, in {os.getcwd()}.")
    if Path(script).suffix == ".ipynb":
        raise UsageError(f"{script} is a notebook. In a notebook, call mplearn.run on a function.")
    if not isinstance(args, tuple | list):
        raise UsageError(f"args must be a list, as in args=['--steps', 10], not {args!r:.60}.")


def execute_script(script: str, arguments: list[str]) -> None:
    import torch.multiprocessing

    main = sys.modules["__main__"]  # each rank has a new, empty one
    main.__file__ = os.path.abspath(script)
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    torch.multiprocessing.spawn = _spawn
    code = compile(Path(script).read_bytes(), main.__file__, "exec", dont_inherit=True)
    try:
        exec(code, vars(main))
    except SystemExit as stop:
        if stop.code not in (0, None):
            raise


def _spawn(
    fn: Callable[..., Any], args: tuple[Any, ...] = (), nprocs: int = 1, *_: Any, **__: Any
) -> None:
    """For a script that starts its own ranks. They are running already, so each takes its part."""
    if nprocs != int(os.environ["LOCAL_WORLD_SIZE"]):
        raise ValueError(
            f"The script spawns {nprocs} processes, but a node has "
            f"{count(int(os.environ['LOCAL_WORLD_SIZE']), 'rank')} here. Run it with -n {nprocs}."
        )
    local_rank = int(os.environ["RANK"]) % nprocs  # LOCAL_RANK repeats where ranks share GPUs
    fn(local_rank, *args)
    if local_rank != 0:
        sys.exit(0)  # what follows `spawn` is for the parent alone
