"""Every lesson has the same ending, and the code that it points to exists."""

import ast
import functools
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import pytest
import torch

from tests.support import ROOT

MEGATRON, TORCH = "0.16.1", "2.13"
POINTERS = "In Megatron-LM and PyTorch"
ENDING = ["What to remember", "Questions", POINTERS, "Exercises", "Further reading"]


def sections(path):
    cells = nbformat.read(path, 4).cells
    text = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    start, *rest = re.split(r"(?m)^## (.*)$", text)
    return {"": start, **dict(zip(rest[::2], rest[1::2]))}


LESSONS = {path.stem: sections(path) for path in sorted(ROOT.glob("notebooks/*.ipynb"))}


@pytest.mark.parametrize("name", LESSONS)
def test_a_lesson_states_its_time_and_has_the_usual_ending(name):
    lesson = LESSONS[name]
    assert re.search(r"\*\*Time\*\* About \d+ minutes for the lesson, and \d+ more", lesson[""])
    assert list(lesson)[-len(ENDING) :] == ENDING
    questions = re.findall(r"(?m)^\*\*\d\.", lesson["Questions"])
    assert 3 <= len(questions) == lesson["Questions"].count("<details>") <= 5
    assert f"Megatron Core {MEGATRON} and PyTorch {TORCH}" in lesson[POINTERS]


def names_in(node, prefix=""):
    """The functions, classes and variables of a module, with `Class.member` for members."""
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.ClassDef(name):
                yield prefix + name
                yield from names_in(child, f"{prefix}{name}.")
            case ast.FunctionDef(name) | ast.Name(name, ast.Store()):
                yield prefix + name
            case _:
                yield from names_in(child, prefix)


@functools.cache  # many lessons point to the same few long files
def names_of(source):
    return set(names_in(ast.parse(source)))


def missing(package, folder):
    """The pointers into `package` that lead nowhere."""
    lost = []
    for lesson, parts in LESSONS.items():
        pointers = re.findall(rf"`({package}/[^`]+)`(?:: ([^|<]*))?", parts[POINTERS])
        assert pointers, lesson
        for file, names in pointers:
            path = folder / file
            found = names_of(path.read_bytes()) if path.is_file() else set()
            wanted = re.findall(r"`(.*?)`", names)
            lost += [(lesson, file, name) for name in wanted or ["?"] if name not in found]
    return lost


@pytest.mark.skipif(not torch.__version__.startswith(f"{TORCH}."), reason="another torch")
def test_the_names_in_pytorch_exist():
    assert missing("torch", Path(torch.__file__).parent.parent) == []


@pytest.mark.full
def test_the_names_in_megatron_exist(tmp_path):
    # The wheel is only read, so one platform's will do on any machine.
    wheel = ["--only-binary=:all:", "--platform=manylinux_2_28_x86_64", "--python-version=3.11"]
    download = [sys.executable, "-m", "pip", "download", "--no-deps", *wheel]
    subprocess.run([*download, f"megatron-core=={MEGATRON}"], cwd=tmp_path, check=True)
    assert missing("megatron", zipfile.Path(next(tmp_path.glob("*.whl")))) == []
