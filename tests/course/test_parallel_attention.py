"""Lesson 05's script, and its graders."""

import inspect
import re
import runpy
import sys

import nbformat
import pytest

import mplearn
from mplearn.checking.comparing import Setting
from mplearn.course.checks import grade
from mplearn.course.exercises import find
from mplearn.course.exercises.parallel_attention.models import DropoutMLP, SeparateAttention
from tests.course.answers.parallel_attention import CORRECT
from tests.support import ROOT

SCRIPT = ROOT / "notebooks/scripts/05_train_layers.py"


def test_without_dropout_the_script_has_the_same_losses_on_any_ranks(capsys):
    losses = []
    for ranks in 1, 3:
        assert not mplearn.run_script(SCRIPT, ranks, ["--dropout", 0, "--steps", 3]).hazards
        losses.append([*map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))])
    assert len(losses[0]) == 3 and losses[1] == pytest.approx(losses[0], abs=2e-4)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--key-heads 4", "Use one of: 1, 2, 4"),
        ("--steps 0", "--steps must be"),
        ("--hidden 120000", "lower --layers or --hidden"),
        ("--dropout x", "--dropout"),
    ],
)
def test_a_bad_flag_gets_one_line(flags, phrase, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), *flags.split()])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(SCRIPT), run_name="__main__")
    (line,) = capsys.readouterr().err.splitlines()
    assert phrase in line


@pytest.mark.parametrize(
    "exercise_id",
    [pytest.param(id, marks=[pytest.mark.full] * ("dropout" not in id)) for id in CORRECT],
)
def test_a_right_answer_passes_with_another_seed(exercise_id):
    assert grade(find(exercise_id), CORRECT[exercise_id][0], Setting(seed=3)).passed


@pytest.mark.parametrize("module", [SeparateAttention, DropoutMLP])
def test_the_notebook_shows_the_module_that_the_grader_uses(module):
    cells = nbformat.read(ROOT / "solutions/05_parallel_attention.ipynb", 4).cells
    assert any(inspect.getsource(module).strip() in cell.source for cell in cells)
