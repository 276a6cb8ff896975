"""A program written against the release keeps working."""

import ast
import dataclasses
import importlib
import inspect
import re

import pytest

from tests.release import interface
from tests.release.released import INTERFACE, code_of, files


def breaks(released, now):
    """The ways in which a call that fitted the `released` parameters could now fail or differ."""
    old, new = ([p.split(" ", 2) for p in listed] for listed in (released, now))
    by_name = {name: (kind, default) for name, kind, default in new}
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR"):
            if kind not in [kind for _, kind, _ in new]:
                yield f"*{name} is gone"
        elif name not in by_name:
            yield f"{name} is gone"
        elif kind != "KEYWORD_ONLY" and [p[:2] for p in new[place : place + 1]] != [[name, kind]]:
            yield f"{name} has moved"
        elif default not in (interface.REQUIRED, by_name[name][1]):
            yield f"{name}'s default has changed"
    for name, _, default in new:
        if default == interface.REQUIRED and name not in [name for name, _, _ in old]:
            yield f"{name} is new, and required"


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (lambda a, b=1, new=2, *, c=3: 0, []),
        (lambda a, *, c=3: 0, ["b is gone"]),
        (lambda a, *, b=1, c=3: 0, ["b has moved"]),
        (lambda a, b=2, *, c=3: 0, ["b's default has changed"]),
        (lambda a, b=1, *, c=3, new: 0, ["new is new, and required"]),
    ],
)
def test_a_break_is_noticed(now, expected):
    released = interface.parameters(lambda a, b=1, *, c=3: 0)
    assert list(breaks(released, interface.parameters(now))) == expected


def test_every_name_and_parameter_is_still_there():
    broken = []
    for path, released in INTERFACE["names"].items():
        module, name, member = re.fullmatch(r"(.+):(\w+)\.?(\w*)", path).groups()
        assert name in importlib.import_module(module).__all__, path
        value = getattr(importlib.import_module(module), name)
        if member:
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            if not hasattr(value, member) and member not in [field.name for field in fields]:
                broken.append(f"{path} is gone")
            value = getattr(value, member, 0)
        broken += [f"{path}: {why}" for why in breaks(released, interface.parameters(value))]
    assert broken == []


def test_every_flag_is_still_there():
    now = interface.flags()
    for command, released in INTERFACE["flags"].items():
        assert released.keys() <= now[command].keys(), command
        assert all(released.get(flag) for flag, needed in now[command].items() if needed), command


def test_every_exercise_is_still_there():
    assert INTERFACE["exercises"].items() <= interface.exercises().items()


@pytest.mark.parametrize("name", files("", ".ipynb") + files("", ".py"))
def test_a_learners_copy_finds_what_it_imports(name):
    """Lessons use private modules too, and show the source of things inside them."""
    trees = [ast.parse(re.sub(r"(?m)^[%!].*$", "", code)) for code in code_of(name)]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and "mplearn" in ast.unparse(node):
            exec(ast.unparse(node), imported)
    assert "mplearn" in imported or name.endswith(".py") or len(imported) > 1
    for text in (ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)):
        root = imported.get(text.partition(".")[0])
        if re.fullmatch(r"[\w.]+", text) and (inspect.ismodule(root) or inspect.isclass(root)):
            eval(text, imported)
