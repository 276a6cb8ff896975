"""Notice a global that the caller has changed in a module that each rank imports anew."""

import ast
import functools
import linecache
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any


def changed_globals(uses: Mapping[ModuleType, set[str]]) -> Iterator[str]:
    """Those among the names in use whose value is not the one that the module's file gives them."""
    for module, names in uses.items():
        if module.__name__ == "__main__":  # its globals are copied
            continue
        written = _definitions("".join(linecache.getlines(vars(module).get("__file__") or "")))
        for name in sorted(names & written.keys()):
            if not _is_as_written(vars(module)[name], written[name], name):
                yield f"{module.__name__}.{name}"


def _is_as_written(value: Any, written: Any, name: str) -> bool:
    if written is FunctionType:
        return getattr(value, "__name__", None) == name
    return type(value) is type(written) and value == written


@functools.lru_cache(maxsize=256)
def _definitions(source: str) -> dict[str, Any]:
    """The constants and plain functions that the source defines, and nothing in it assigns again."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the rank will report it
        return {}
    found: dict[str, Any] = {}
    first_assignments = set()
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name() as target], ast.Constant(value)) | ast.AnnAssign(
                ast.Name() as target, _, ast.Constant(value)
            ) if target.id not in found:
                found[target.id] = value
                first_assignments.add(target)
            case ast.FunctionDef(name=name, decorator_list=[]):
                found[name] = FunctionType
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Store()) if node not in first_assignments:
                found.pop(name, None)
    return found
