"""Describe the public interface as data. To pin a release, with its source on the path:

python -m tests.release.interface > tests/release/VERSION/interface.json
"""

import dataclasses
import importlib
import inspect
import json

import typer

PUBLIC = [
    "mplearn",
    "mplearn.checking",
    "mplearn.models",
    "mplearn.parallel",
    "mplearn.parallel.data",
    "mplearn.parallel.pipeline",
    "mplearn.parallel.sequence",
    "mplearn.planning",
    "mplearn.tracing",
    "mplearn.training",
    "mplearn.viz",
]
REQUIRED = "required"


def parameters(function):
    """Each as "name kind default". Only a plain default is spelled out."""

    def default(parameter):
        if parameter.default is parameter.empty:
            return "-" if parameter.kind.name.startswith("VAR") else REQUIRED
        is_plain = isinstance(parameter.default, bool | int | float | str | tuple | None)
        return repr(parameter.default) if is_plain else "-"

    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a property, a field or a built-in
        return []
    return [f"{p.name} {p.kind.name} {default(p)}" for p in listed if not p.name.startswith("_")]


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("mplearn")]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in names if not name.startswith("_"))


def names():
    found = {}
    for module in map(importlib.import_module, PUBLIC):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}:{name}"] = parameters(value)
            for member in members(value) if inspect.isclass(value) else ():
                found[f"{module.__name__}:{name}.{member}"] = parameters(getattr(value, member, 0))
    return found


def flags():
    """For each command, its flags and arguments, and whether each must be given."""
    from mplearn.cli import app

    return {
        name: {flag: p.required for p in command.params for flag in (*p.opts, *p.secondary_opts)}
        for name, command in typer.main.get_command(app).commands.items()
    }


def exercises():
    from mplearn.course.exercises import EXERCISES

    return {id: f"{e.lesson} {e.answer_name}" for id, e in EXERCISES.items()}


if __name__ == "__main__":
    print(json.dumps({"names": names(), "flags": flags(), "exercises": exercises()}, indent=1))
