"""Every mistake in docs/mistakes.md has a source, a diagnosis and a test that exists, and
docs/causes.md lists the causes that the source can give.
"""

import ast
import re

from mplearn.course.exercises.planning_a_run import formulas
from tests.support import ROOT


def test_every_row_names_a_test_that_exists():
    lines = (ROOT / "docs/mistakes.md").read_text().splitlines()
    rows = [line.split("|")[1:-1] for line in lines if re.match(r"\| (?!Mistake \|)", line)]
    assert len(rows) >= 32
    for mistake, source, diagnosis, test in rows:
        assert source.strip() and diagnosis.strip(), mistake
        name, path = re.fullmatch(r" \[`(\w+)`\]\(\.\./(\S+)\) ", test).groups()
        assert f"\ndef {name}(" in (ROOT / path).read_text(), mistake


TABLES = {"_CAUSES", "FIXES", "_MISMATCHES"}  # dicts whose keys are causes


def holders_of_causes(node):
    """The expressions in which this node names causes."""
    match node:
        case ast.keyword(arg="cause", value=value) | ast.Assign([ast.Name("cause")], value):
            return [value]
        case ast.Assign([ast.Tuple(names)], ast.Tuple(values)):
            return [v for name, v in zip(names, values) if getattr(name, "id", "") == "cause"]
        case ast.arguments(args=[*_, ast.arg("cause")], defaults=[*_, default]):
            return [default]
        case ast.Call(ast.Name("Explanation" | "not_comparable"), [cause, *_]):
            return [cause]
        case ast.Call(ast.Name("partial"), [ast.Name("Explanation"), cause, *_]):
            return [cause]
        case ast.Call(ast.Name("MismatchError"), [_, _, cause]):
            return [cause]
        case ast.Assign([ast.Name("_CAUSE_OF")], ast.Dict(values=values)):
            return values
        case ast.Assign([ast.Name(name)], ast.Dict(keys)) | ast.AnnAssign(
            ast.Name(name), _, ast.Dict(keys)
        ) if name in TABLES:
            return keys
    return []


def literals(node):
    if isinstance(node, ast.IfExp):
        return literals(node.body) | literals(node.orelse)
    return {node.value} - {None} if isinstance(node, ast.Constant) else set()


def test_the_list_of_causes_agrees_with_the_source():
    tables = [
        *formulas.MEMORY_SLIPS.values(),
        *formulas.TRAFFIC_SLIPS.values(),
        formulas.UNIT_SLIPS,
    ]
    found = {"unknown"} | {f"formula_{slip}" for table in tables for slip in table}
    for package in "checking", "course", "simulator", "tracing":
        for path in (ROOT / "src/mplearn" / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                for holder in holders_of_causes(node):
                    found |= literals(holder)
    rows = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/causes.md").read_text(), re.MULTILINE)
    listed = [cause for row in rows for cause in re.findall(r"`(.*?)`", row)]
    assert all(re.fullmatch(r"[a-z][a-z0-9_]*", cause) for cause in listed)
    assert sorted(listed) == sorted(found)
