"""Lesson 10's script, and its graders."""

import re
import runpy
import sys

import pytest

import mplearn
from mplearn.checking.comparing import Setting
from mplearn.course.checks import grade
from mplearn.course.exercises import find
from tests.course.answers.sequence_parallel import CORRECT, StillAttendsAlone
from tests.support import ROOT

SCRIPT = ROOT / "notebooks/scripts/10_split_tokens.py"


def numbers(after, text):
    return [float(found.replace(",", "")) for found in re.findall(rf"{after} +([\d.,]+)", text)]


def test_the_script_is_exact_and_saves_memory_except_on_shards_alone(capsys):
    printed = []
    for ranks in 1, 3:
        assert not mplearn.run_script(SCRIPT, ranks, ["--dropout", 0, "--steps", 2]).hazards
        printed.append(capsys.readouterr().out)
    one, three = printed
    assert len(numbers("loss", one)) == 2
    assert numbers("loss", three) == pytest.approx(numbers("loss", one), abs=2e-4)
    assert [error > 1 for error in numbers("error", three)] == [False, True, False, False]
    whole, _, tensor, sequence = numbers("saves", three)
    assert sequence == pytest.approx(whole / 3, rel=0.02) and sequence < tensor < whole
    assert numbers("differ by", three) == [0]


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--heads 4", "Use one of: 1, 2, 4"),
        ("--length 2", "a token for each rank"),
        ("--hidden 120000", "--hidden must be"),
        ("--steps 0", "--steps must be"),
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


def test_a_wrapper_that_attends_alone_is_shown_its_wrong_tokens():
    report = grade(find("repair_naive_wrapper"), StillAttendsAlone, Setting()).report
    assert report.findings[0].tokens.wrong_tokens() == list(range(10, 29))


@pytest.mark.full
@pytest.mark.parametrize("exercise_id", CORRECT)
def test_a_right_answer_passes_with_another_seed(exercise_id):
    result = grade(find(exercise_id), CORRECT[exercise_id][0], Setting(seed=3))
    assert result.passed, result
