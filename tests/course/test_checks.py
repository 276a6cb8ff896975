import re

import pytest
import torch

import mplearn
from mplearn.course.exercises import EXERCISES
from tests.support import one_line

REPAIRS = [exercise for exercise in EXERCISES.values() if exercise.broken]
IMPORTS = """
import torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from mplearn.parallel import *
"""


def define(source, name):
    namespace = {"__name__": "__main__"}
    exec(IMPORTS + source, namespace)
    return namespace[name]


def test_a_stub_is_not_started_and_does_not_raise(capsys):
    def stub(piece, group):
        raise NotImplementedError

    result = mplearn.check("global_mean", stub)
    assert (result.status, bool(result)) == ("not_started", False)
    assert "not started" in capsys.readouterr().out


def test_torchs_own_not_implemented_error_is_a_failure():
    with pytest.raises(mplearn.CheckFailed):
        mplearn.check("global_mean", lambda piece, group: torch.nn.Module()(piece))


@pytest.mark.parametrize(
    "exercise",
    [pytest.param(e, marks=[pytest.mark.full] * (e.id == "repair_loss_scale")) for e in REPAIRS],
    ids=lambda exercise: exercise.id,
)
def test_a_repair_is_not_started_until_its_code_changes(exercise, capsys):
    commented = exercise.broken.replace(":\n", ":  # hmm\n\n")
    answer = define(commented, exercise.answer_name)
    assert mplearn.check(exercise.id, answer).status == "not_started"
    assert ("not yet" in capsys.readouterr().out) != exercise.is_blind
    edited = re.sub(r"(def .*:\n)( +)", r"\1\2unused = 0\n\2", exercise.broken, count=1)
    with pytest.raises(mplearn.CheckFailed):
        mplearn.check(exercise.id, define(edited, exercise.answer_name))


def test_a_failure_shows_the_report_and_no_stack(capsys):
    with pytest.raises(mplearn.CheckFailed) as failure:
        mplearn.check("global_mean", lambda piece, group: piece.mean())
    assert "not yet, on 3 ranks" in str(failure.value)
    assert str(failure.value) in capsys.readouterr().out
    assert len(failure.value._render_traceback_()) == 1


def test_what_is_no_answer_is_named():
    with pytest.raises(mplearn.CheckFailed, match="without calling it"):
        mplearn.check("conv1d_column", torch.nn.Linear(2, 2))
    with pytest.raises(mplearn.UsageError, match="Did you mean 'conv1d_column'"):
        mplearn.check("conv1d_colum", print)
    with pytest.raises(mplearn.UsageError, match="id comes first"):
        mplearn.check(print, "conv1d_column")


def test_hints_come_one_at_a_time(capsys):
    hints = EXERCISES["gated_mlp"].hints
    for shown in (1, 2, 3, 3):
        mplearn.hint("gated_mlp")
        text = one_line(capsys.readouterr().out)
        assert [hint in text for hint in hints] == [number < shown for number in range(3)]
