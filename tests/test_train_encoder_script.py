"""Lesson 07's script: one process or several ranks, and the same losses."""

import re
import runpy
import sys

import pytest

import mplearn
from tests.support import ROOT

SCRIPT = ROOT / "notebooks" / "scripts" / "07_train_encoder.py"


@pytest.fixture
def python(monkeypatch, capsys):
    def run(*flags):
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *flags])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return capsys.readouterr().out

    return run


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


@pytest.mark.full
def test_it_learns_and_every_way_gives_the_same_losses(python, capsys):
    alone = python()
    assert alone.startswith("one process, with stages on ")
    assert float(re.findall(r"accuracy (.*)%", alone)[-1]) > 90
    for ranks, flags in (3, []), (1, []), (1, ["--devices", "cuda:0,cuda:1,cuda:2"]):
        assert mplearn.run_script(SCRIPT, ranks, ["--epochs", 1, *flags], gpus=3).hazards == []
        assert losses(capsys.readouterr().out) == pytest.approx(losses(alone)[:1], abs=1e-3)


@pytest.mark.parametrize(
    ("flags", "ranks", "words"),
    [
        (["--devices", "cpu,cuda:99"], None, "There is no cuda:99"),
        (["--devices", ""], None, "Cannot use the device ''"),
        (["--devices", "cpu"], 2, "--devices is for one process"),
        (["--epochs", "0"], None, "--epochs must be 1 or more"),
        (["--seed", "-1"], None, "--seed must be from 0"),
        (["--what"], None, "--what"),
        ([], 7, "Cannot divide 6 layers among 7 stages"),
    ],
)
def test_a_bad_request_gets_one_line(flags, ranks, words, python, monkeypatch, capsys):
    if ranks:
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
    with pytest.raises(SystemExit, match="2"):
        python(*flags)
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
