"""Read from the stack, and from the source around each line, why a rank uses a file."""

from __future__ import annotations

import ast
import functools
import linecache
import os
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from mplearn.tracing.locations import UNKNOWN, Location, is_installed, is_machinery, owner_of

_TESTS = {"exists", "isdir", "isfile", "is_dir", "is_file", "lexists"}
_ACTS = {
    "mkdir": "mkdir",
    "makedirs": "makedirs",
    "rename": "move",
    "move": "move",
    "load": "read",
    **dict.fromkeys(("remove", "unlink", "rmtree", "rmdir"), "delete"),
}
_TOLERANCES = ("exist_ok", "missing_ok", "ignore_errors")
_FILE_ERRORS = {"OSError", "IOError", "FileNotFoundError", "FileExistsError"}
_SHORT_TRY = 3  # statements. A longer `try` is not there for one file


class LineContext(NamedTuple):
    """Of one line of source."""

    polls: bool = False  # it is in a loop that waits for something
    catches: frozenset[str] = frozenset()  # the exceptions that it recovers from
    is_tested: bool = False  # it is under an `if` that asks whether a path exists
    intent: tuple[str, int] | None = None  # the action and line in `if exists(path): act(path)`


class FileCaller:
    """The stack of one access, innermost first."""

    def __init__(self, frame: FrameType | None) -> None:
        self.python: list[FrameType] = []  # the standard library's, below all others
        self.packages: list[FrameType] = []  # those below the program's innermost line
        self.own: list[FrameType] = []
        while frame is not None:
            kind = _kind(frame.f_code.co_filename)
            if kind == "own":
                self.own.append(frame)
            elif kind == "package" and not self.own:
                self.packages.append(frame)
            elif kind == "python" and not (self.own or self.packages):
                self.python.append(frame)
            frame = frame.f_back

    @property
    def location(self) -> Location:
        if (frame := next(iter(self.own or self.packages), None)) is None:
            return UNKNOWN
        return Location(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)

    @property
    def polls(self) -> bool:
        sleepers = [frame for frame in self.packages if "sleep" in frame.f_code.co_names]
        return any(_around(frame).polls for frame in (*sleepers, *self.own))

    @property
    def is_tested(self) -> bool:
        return any(_around(frame).is_tested for frame in self.own)

    @property
    def catches(self) -> bool:
        caught = [_around(frame).catches for frame in self.own]
        return any(each & _FILE_ERRORS for each in caught) or any(
            "Exception" in c for c in caught[:1]
        )

    @property
    def intent(self) -> tuple[str, int] | None:
        return _around(self.own[0]).intent if self.own and not self.packages else None

    @property
    def tolerates(self) -> bool:
        """Whether it is no error that a folder is there already, or that a file is gone."""
        names = [frame.f_code.co_name for frame in self.python]
        asked = any(frame.f_locals.get(name) for frame in self.python for name in _TOLERANCES)
        return asked or names.count("makedirs") > 1 or bool(self.packages) or self.catches

    @property
    def makes_parents(self) -> bool:
        return any(f.f_code.co_name == "makedirs" or f.f_locals.get("parents") for f in self.python)

    @property
    def asks_if_it_exists(self) -> bool:
        return bool(self.python) and self.python[-1].f_code.co_name in _TESTS

    def is_in(self, module: str) -> bool:
        return any(frame.f_globals.get("__name__") == module for frame in self.python)

    def names(self, path: str) -> bool:
        """Whether the program opens the path itself, or passes it or its folder to a package."""
        if not (self.own and self.packages):
            return bool(self.own)
        given = (os.path.abspath(name) for name in _paths_given(self.packages[-1]))
        return any(path.startswith(name) for name in given)


def _paths_given(frame: FrameType) -> Iterator[str]:
    code, variables = frame.f_code, frame.f_locals
    for name in (*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], "args", "kwargs"):
        value = variables.get(name)
        values = (
            value.values() if type(value) is dict else value if type(value) is tuple else [value]
        )
        for each in values:
            if isinstance(each, str | os.PathLike) and (text := os.fspath(each)):
                yield os.fsdecode(text)


@functools.lru_cache(maxsize=4096)
def _kind(file: str) -> str:
    owner = owner_of(file)
    if owner == "python" or is_machinery(file):
        return "machinery" if owner == "mplearn" else "python"
    return "own" if owner == "user" and not is_installed(file) else "package"


def _around(frame: FrameType) -> LineContext:
    return _context(frame.f_code, frame.f_code.co_filename, frame.f_lineno)


@functools.lru_cache(maxsize=4096)
def _context(code: CodeType, file: str, line: int) -> LineContext:
    found = LineContext()
    linecache.checkcache(file)
    node: ast.AST | None = _parsed("".join(linecache.getlines(file)))
    while node is not None:  # from the module inwards
        inner = next((n for n in _parts(node) if n.lineno <= line <= (n.end_lineno or 0)), None)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found = LineContext()
        elif isinstance(node, ast.While | ast.For):
            found = found._replace(polls=found.polls or _waits(node, in_header=inner is None))
        elif isinstance(node, ast.Try | ast.With) and inner in node.body:
            found = found._replace(catches=found.catches | _caught(node))
        elif isinstance(node, ast.If) and _TESTS & _called(node.test):
            found = found._replace(is_tested=True, intent=None if inner else _intent(node))
        node = inner
    return found


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> ast.AST | None:
    try:
        return ast.parse(source)
    except SyntaxError:
        return None


def _parts(node: ast.AST) -> list[ast.stmt | ast.ExceptHandler]:
    return [n for n in ast.iter_child_nodes(node) if isinstance(n, ast.stmt | ast.ExceptHandler)]


def last_name(node: ast.AST) -> str:
    """`c` for both `c` and `a.b.c`."""
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _called(node: ast.AST) -> set[str]:
    return {last_name(each.func) for each in ast.walk(node) if isinstance(each, ast.Call)}


def _waits(loop: ast.While | ast.For, in_header: bool) -> bool:
    """A training loop may sleep too, but it is longer, and calls `backward` or `step`."""
    called = _called(loop)
    is_while = isinstance(loop, ast.While)
    leaves = is_while or any(isinstance(n, ast.Break | ast.Return) for n in ast.walk(loop))
    if "sleep" in called and leaves and not called & {"backward", "step"}:
        return True
    spins = len(loop.body) == 1 and isinstance(loop.body[0], ast.If | ast.Try)
    return is_while and (in_header or spins)


def _caught(node: ast.Try | ast.With) -> frozenset[str]:
    if len(node.body) > _SHORT_TRY:
        return frozenset()
    if isinstance(node, ast.With):
        kinds = [item.context_expr for item in node.items if "suppress" in _called(item)]
    else:
        recovering = [each for each in node.handlers if not isinstance(each.body[0], ast.Raise)]
        kinds = [each.type or ast.Name("Exception") for each in recovering]
    return frozenset(last_name(each) for kind in kinds for each in ast.walk(kind))


def _intent(node: ast.If) -> tuple[str, int] | None:
    test = node.test.operand if isinstance(node.test, ast.UnaryOp) else node.test
    values = (
        each.value for each in node.body if isinstance(each, ast.Expr | ast.Assign | ast.Return)
    )
    parts = (part for value in values if value for part in ast.walk(value))
    for call in parts if isinstance(test, ast.Call) else ():
        if (
            isinstance(call, ast.Call)
            and last_name(call.func) in _ACTS
            and _subject(call) == _subject(test)  # type: ignore[arg-type]
            and not any(keyword.arg in _TOLERANCES for keyword in call.keywords)
        ):
            return _ACTS[last_name(call.func)], call.lineno
    return None


def _subject(call: ast.Call) -> str:
    """`path` for both `os.mkdir(path)` and `path.mkdir()`."""
    return ast.dump(call.args[0] if call.args else getattr(call.func, "value", call))
