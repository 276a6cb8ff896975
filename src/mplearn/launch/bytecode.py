"""What a piece of code imports, names and replaces, read without running it."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_LOADS_A_VARIABLE = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")


class Import(NamedTuple):
    module: str
    level: int  # the number of leading dots
    members: tuple[str, ...]  # after `from module import`


class Mentions(NamedTuple):
    names: frozenset[str]  # of globals and attributes
    imports: tuple[Import, ...]
    imported_as: dict[str, str]  # the module that each imported variable came from
    assigned: tuple[tuple[str, ...], ...]  # `a.b.c = ...` is ("a", "b", "c")


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    """Those of `code` and of the functions and classes that it defines."""
    names: set[str] = set()
    imports, assigned, imported_as = [], [], {}
    for each in _nested(code):
        names.update(each.co_names)
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        path: tuple[str, ...] = ()
        for i, step in enumerate(steps):
            # Python 3.13 fuses two steps into one, which then has two variables.
            variables = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            if step.opname == "IMPORT_NAME":
                imports.append(Import(step.argval, steps[i - 2].argval, steps[i - 1].argval or ()))
            elif step.opname == "STORE_ATTR":
                assigned += [(*path, step.argval)] if path else []
            elif step.opname.startswith("STORE_") and steps[i - 1].opname.startswith("IMPORT_"):
                imported_as[variables[0]] = "" if imports[-1].level else imports[-1].module
            if any(load in step.opname for load in _LOADS_A_VARIABLE):
                path = variables[-1:]
            else:
                path = (*path, step.argval) if path and step.opname == "LOAD_ATTR" else ()
    return Mentions(frozenset(names), tuple(imports), imported_as, tuple(assigned))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
