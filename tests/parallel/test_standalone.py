"""`parallel` works when it is copied into someone's own project, under another name."""

import ast
import os
import shutil
import subprocess
import sys

import pytest

from mplearn.launch.backends import loopback_environment
from tests.support import ROOT
from tests.warm.plugin import warm_python

PACKAGE = ROOT / "src/mplearn/parallel"
METHODS = sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))


@pytest.mark.parametrize("method", METHODS)
def test_a_method_runs_with_torch_alone_and_without_the_others(method, tmp_path):
    others = [name for name in METHODS if name != method]
    shutil.copytree(
        PACKAGE, tmp_path / "mine", ignore=shutil.ignore_patterns(*others, "__pycache__")
    )
    shutil.copy(ROOT / "tests/parallel/standalone_program.py", tmp_path / "program.py")
    options = {"cwd": tmp_path, "env": os.environ | loopback_environment(), "text": True}
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    commands = ([warm_python(), "program.py", method, str(rank)] for rank in range(3))
    ranks = [subprocess.Popen(command, **options) for command in commands]
    try:
        for rank in ranks:
            output, _ = rank.communicate(timeout=120)
            assert rank.returncode == 0 and method in output.split(), output
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def test_it_imports_only_torch_and_the_standard_library():
    imported = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    assert imported - sys.stdlib_module_names == {"torch"}
