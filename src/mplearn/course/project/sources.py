"""Derive the hand-out, and each milestone's solution, from `solutions/project/`.

A comment `# milestone 3` marks a line, or the statement that begins on it, as new in that milestone.
Before it, the statement is left out, and an `if` leaves its `else` branch. Imports that are then unused
go too, and so do the files that nothing imports.
"""

import ast
import re
from pathlib import Path

from mplearn.course.catalogue import MILESTONES, PROJECT
from mplearn.course.folders import shipped

REFERENCE, SCRIPT, NATIVE_SCRIPT = "one_device.py", "train.py", "train_native.py"
_BRIEF = "brief.md"
_TAG = re.compile(r"  # milestone (\d)$", re.MULTILINE)


def solution_folder() -> Path:
    return shipped() / "solutions" / PROJECT


def files_after(milestone: int, source: Path | None = None) -> dict[str, bytes]:
    """A learner's folder, with the solution up to that milestone. 0 gives the hand-out."""
    source = source or solution_folder()
    files = {"README.md": _BRIEF, "sample.txt": "sample.txt", "prepare.py": "prepare.py"}
    texts = {name: (source / origin).read_text("utf-8") for name, origin in files.items()}
    wanted = {SCRIPT: SCRIPT if milestone else REFERENCE}
    if milestone == len(MILESTONES):
        wanted[NATIVE_SCRIPT] = NATIVE_SCRIPT
    while wanted:
        name, origin = wanted.popitem()
        code = _without_unused_imports(_up_to(milestone, (source / origin).read_text("utf-8")))
        imported = (f"{module}.py" for module in re.findall(r"(?m)^from (\w+) import", code))
        texts[name] = code
        wanted |= {
            file: file for file in imported if (source / file).exists() and file not in texts
        }
    return {name: text.encode() for name, text in sorted(texts.items())}


def hints(exercise_id: str) -> tuple[str, ...]:
    """They are in the brief, under each milestone."""
    brief = (solution_folder() / _BRIEF).read_text("utf-8")
    found = re.findall(r"(?s)<summary>Hint \d</summary>(.*?)</details>", brief)
    first = 3 * list(MILESTONES).index(exercise_id)
    return tuple(" ".join(text.split()) for text in found[first : first + 3])


def _up_to(milestone: int, code: str) -> str:
    while tag := next((tag for tag in _TAG.finditer(code) if int(tag[1]) > milestone), None):
        lines, row = code.splitlines(keepends=True), code.count("\n", 0, tag.start())
        statements = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.stmt))
        statement = next((node for node in statements if node.lineno == row + 1), None)
        end = statement.end_lineno if statement else row + 1
        otherwise = statement.orelse if isinstance(statement, ast.If) else []
        kept = lines[otherwise[0].lineno - 1 : end] if otherwise else []
        lines[row:end] = [line.removeprefix("    ") for line in kept]
        code = "".join(lines)
    code = re.sub(r"\(\n +\)", "()", _TAG.sub("", code))
    return re.sub(r"\n{3,}(?= )", "\n\n", code)


def _without_unused_imports(code: str) -> str:
    tree, lines = ast.parse(code), code.splitlines(keepends=True)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for node in reversed(tree.body):
        if isinstance(node, ast.ImportFrom) and any(a.name not in used for a in node.names):
            node.names = [alias for alias in node.names if alias.name in used]
            lines[node.lineno - 1 : node.end_lineno] = [f"{ast.unparse(node)}\n"] * bool(node.names)
    return "".join(lines)
