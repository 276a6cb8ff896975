"""Run a script on a rank, as `python script.py arguments...` or `python -m module` would."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path

from mplearn.errors import UsageError


def check_script(
    script: str | os.PathLike[str], args: Sequence[object], module: bool = False
) -> None:
    if module:
        _check_module(os.fspath(script))
    elif not Path(script).is_file():
        raise UsageError(f"There is no script {os.fspath(script)!r} here, in {os.getcwd()}.")
    elif Path(script).suffix == ".ipynb":
        raise UsageError(f"{script} is a notebook. In a notebook, call mplearn.run on a function.")
    if not isinstance(args, tuple | list):
        raise UsageError(f"args must be a list, as in args=['--steps', 10], not {args!r:.60}.")


def _check_module(name: str) -> None:
    """Only its package is looked for: finding a submodule would run the package's code here."""
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"-m takes a module's name, as in -m package.train, not {name!r}.")
    package = name.partition(".")[0]
    if not (PathFinder.find_spec(package, [os.getcwd()]) or importlib.util.find_spec(package)):
        raise UsageError(f"There is no module {package!r} in {os.getcwd()}, and none is installed.")


def execute_script(script: str, arguments: list[str]) -> None:
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    with may_exit():
        run_main(os.path.abspath(script))


def execute_module(name: str, arguments: list[str]) -> None:
    sys.argv = ["-m", *arguments]
    sys.path.insert(0, os.getcwd())
    with may_exit():
        spec = _find(name)
        if spec.submodule_search_locations is not None:
            spec = _find(f"{name}.__main__")
        sys.argv[0] = f"{spec.origin}"
        run_main(sys.argv[0], spec=spec)


def run_main(file: str, name: str = "__main__", spec: ModuleSpec | None = None) -> None:
    """Unlike `runpy`, this leaves the globals in place, for threads and exit handlers."""
    main = sys.modules["__main__"]  # each rank has a new, empty one
    main.__file__, main.__name__, main.__spec__ = file, name, spec
    main.__package__ = spec.parent if spec else None
    exec(SourceFileLoader(name, file).source_to_code(Path(file).read_bytes(), file), vars(main))


@contextlib.contextmanager
def may_exit() -> Iterator[None]:
    try:
        yield
    except SystemExit as stop:
        if stop.code not in (0, None):
            raise


def _find(name: str) -> ModuleSpec:
    if spec := importlib.util.find_spec(name):
        return spec
    raise ModuleNotFoundError(f"No module named {name!r}")
