"""What the program's text says about the lines of its calls."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mplearn.tracing.locations import Location

Stack = Sequence[Location]  # innermost first

_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_LOOPS = ast.For, ast.While, *_COMPREHENSIONS
_CHOICES = ast.If, ast.IfExp, ast.Match, ast.Try, ast.BoolOp
_JUMPS = ast.Return, ast.Continue, ast.Break
_IS_DISTRIBUTED = re.compile(r"world|initiali[sz]ed|available|distributed")
_BY_POSITION = re.compile(r"rank|stage|first|last|root|main|master|src")


class _InBlock(NamedTuple):
    """A statement, in a block of statements that run one after another."""

    block: list[ast.stmt]
    statement: ast.stmt


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text).body
    except (SyntaxError, ValueError):
        return []


def _places(location: Location) -> list[_InBlock]:
    """The statements around a line, from its function's body inwards. Empty if there is no text."""
    blocks = [_parsed("".join(linecache.getlines(location.file)))]
    places: list[_InBlock] = []
    while found := [
        _InBlock(block, statement)
        for block in map(_without_with, blocks)
        for statement in block
        if statement.lineno <= location.line <= (statement.end_lineno or 0)
    ]:
        statement = found[0].statement
        places = [] if isinstance(statement, _SCOPES) else [*places, found[0]]
        parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
        blocks = [getattr(p, name, []) for p in parts for name in ("body", "orelse", "finalbody")]
    return places


def _without_with(block: list[ast.stmt]) -> list[ast.stmt]:
    """A `with` always runs its body."""
    return [
        inner
        for each in block
        for inner in (_without_with(each.body) if isinstance(each, ast.With) else [each])
    ]


def _has(statement: ast.AST, kinds: tuple[type, ...]) -> bool:
    return any(isinstance(node, kinds) for node in ast.walk(statement))


class _Fork(NamedTuple):
    """Where the way to one call leaves the way to another, in the same function."""

    places: list[_InBlock]  # from the first statement that the two do not share
    inner: Stack  # the lines of the functions that are called from there


def _forks(one: Stack, other: Stack) -> tuple[_Fork, _Fork] | None:
    depth = next((i for i, (a, b) in enumerate(zip(one[::-1], other[::-1])) if a != b), None)
    if depth is None:
        return None
    a, b = one[-1 - depth], other[-1 - depth]
    if (a.file, a.function) != (b.file, b.function):
        return None
    mine, theirs = _places(a), _places(b)
    for level, (x, y) in enumerate(zip(mine, theirs)):
        if x.statement is not y.statement:
            return _Fork(mine[level:], one[: -1 - depth]), _Fork(
                theirs[level:], other[: -1 - depth]
            )
    return None


def in_branches(one: Stack, other: Stack) -> bool:
    """Whether the calls are in the `if` and the `else` of one statement, or the like."""
    forks = _forks(one, other)
    return forks is not None and forks[0].places[0].block != forks[1].places[0].block


def may_be_alternatives(one: Stack, other: Stack) -> bool:
    """Whether a rank may make one call in place of the other, so that they are one collective."""
    if (forks := _forks(one, other)) is None or in_branches(one, other):
        return True
    first, second = sorted((fork.places[0].statement for fork in forks), key=lambda s: s.lineno)
    if isinstance(first, _CHOICES) and _has(first, _JUMPS):
        return True
    if not (isinstance(first, ast.If) and isinstance(second, ast.If)):
        return isinstance(first, _CHOICES) and isinstance(second, _CHOICES)
    by_position = all(_BY_POSITION.search(ast.unparse(each.test)) for each in (first, second))
    return by_position or _names(first.test) == _names(second.test)


def is_optional(one: Stack, other: Stack) -> bool:
    """Whether the call `one` is under an `if` that the call `other` is not under."""
    forks = _forks(one, other)
    return forks is not None and any(isinstance(p.statement, ast.If) for p in forks[0].places)


def comes_too(one: Stack, other: Stack) -> bool:
    """Whether a rank that makes the call `other` also makes `one`, just before or after it."""
    if (forks := _forks(one, other)) is None or in_branches(one, other):
        return False
    mine, theirs = forks
    block, statement = mine.places[0]
    between = block[block.index(theirs.places[0].statement) : block.index(statement)]
    if any(_has(each, _JUMPS) for each in between) or not _always_runs(mine.places):
        return False
    return all(
        _always_runs(places := _places(line)) and not _may_leave_first(places[0])
        for line in mine.inner
    )


def _asks_if_distributed(statement: ast.stmt) -> bool:
    """Such an `if` goes the same way on every rank."""
    test = ast.unparse(statement.test) if isinstance(statement, ast.If) else ""
    return bool(_IS_DISTRIBUTED.search(test)) and not re.search(r"rank|%| and | or (?!not )", test)


def _always_runs(places: list[_InBlock]) -> bool:
    if not places or not all(_asks_if_distributed(place.statement) for place in places[:-1]):
        return False
    return not _has(places[-1].statement, (*_CHOICES, *_LOOPS, ast.Lambda))


def _may_leave_first(place: _InBlock) -> bool:
    earlier = place.block[: place.block.index(place.statement)]
    return any(_has(each, _JUMPS) and not _asks_if_distributed(each) for each in earlier)


class DictUse(NamedTuple):
    """A call goes through the entries of what may be a dict."""

    path: list[str]  # ["self", "meters"]. Empty if an expression makes the dict
    method: str  # "items", "values" or "keys"
    variable: str | None  # the loop's first. None if one tensor holds all the entries


def dict_use(location: Location) -> DictUse | bool:
    """If there is none: whether the line is in some other loop."""
    if not (places := _places(location)):
        return False
    block, statement = places[-1]
    if hasattr(statement, "body"):
        return True
    earlier = block[: block.index(statement)]
    if packed := _packed_dict(statement, earlier):
        return packed
    loops = [place.statement for place in places if isinstance(place.statement, _LOOPS)]
    innermost = [*loops, *_generators(statement)][-1:]
    if innermost and isinstance(loop := innermost[0], ast.For | ast.comprehension):
        target = loop.target.elts[0] if isinstance(loop.target, ast.Tuple) else loop.target
        use = _dict_in(loop.iter)
        if use and isinstance(target, ast.Name) and _uses_entry(statement, loop):
            return use._replace(variable=target.id)
    return bool(innermost)


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _uses_entry(call: ast.stmt, loop: ast.For | ast.comprehension) -> bool:
    """Whether the call is given the loop's variables, or something made directly from them."""
    entry = _names(loop.target)
    assignments = (each for each in ast.walk(loop) if isinstance(each, ast.Assign))
    made = [each.targets[0] for each in assignments if _names(each.value) & entry]
    return bool(_names(call) & entry.union(*map(_names, made)))


def _generators(node: ast.AST) -> Iterator[ast.comprehension]:
    return (each for each in ast.walk(node) if isinstance(each, ast.comprehension))


def _dict_in(node: ast.expr) -> DictUse | None:
    method = "keys"
    match node:
        case ast.Call(ast.Name("list" | "tuple"), [inner]) | ast.Starred(inner):
            return _dict_in(inner)
        case ast.Call(ast.Attribute(owner, "items" | "values" | "keys" as method), []):
            node = owner
    path = ast.unparse(node).split(".")
    if all(map(str.isidentifier, path)):
        return DictUse(path, method, None)
    return DictUse([], method, None) if method == "items" else None


def _packed_dict(call: ast.stmt, earlier: list[ast.stmt]) -> DictUse | None:
    """`x = torch.stack(list(d.values()))`, and then at once a call on `x`."""
    match earlier[-1:], call:
        case (
            [ast.Assign([ast.Name(made)], ast.Call(ast.Attribute(_, maker), [values, *_]))],
            ast.Expr(ast.Call(_, [ast.Name(passed), *_])),
        ) if made == passed and maker in ("stack", "cat", "tensor", "as_tensor"):
            if isinstance(values, ast.ListComp):
                return _dict_in(values.generators[0].iter)
            return _dict_in(
                values.elts[0] if isinstance(values, ast.List) and values.elts else values
            )
    return None
