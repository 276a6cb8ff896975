import json
import sys

import pytest

from mplearn.cli import main


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["chek"], "No such command"),
        (["check"], "Missing argument"),
        (["check", "a.ipynb", "--nope"], "--nope"),
        (["check", "a.ipynb"], "a.ipynb is not there"),
        (["check", "."], "a folder"),
        (["check", "a.ipynb", "--backend", "mpi"], "sim, gloo, nccl, auto"),
        (["check", "a.ipynb", "--timeout", "0"], "positive number"),
        (["exercises"], "no notebooks in solutions"),
        (["exercises", "--into", "solutions"], "another folder"),
        (["run", "absent.py"], "no script"),
        (["run", "-n", "2000", __file__], "at most 1024"),
        (["run", "-n", "4", "--nodes", "3", __file__], "divides"),
        (["run", "-n", "4", "--gpus", "2", __file__], "a GPU each"),
        (["run", "--stall", "-1", __file__], "positive number"),
        (["run", "--hardware", "b200", __file__], "h100"),
        (["run", "--perfetto", "train.py", __file__], ".json file"),
        (["run", "--measure", "--backend", "gloo", __file__], "Only the simulator"),
        (["outputs"], "no lessons"),
    ],
)
def test_a_bad_command_gets_one_line(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["mplearn", *arguments])
    with pytest.raises(SystemExit) as stop:
        main()
    out, err = capsys.readouterr()
    assert (stop.value.code, out, err.count("\n")) == (2, "", 1)
    assert words in err


@pytest.mark.full
def test_doctor_tries_each_backend(cli):
    done = cli("doctor", "--json")
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == 0
    assert [checks[name]["status"] for name in ("sim", "gloo", "torchrun")] == ["ok"] * 3
    assert checks["nccl"]["status"] == "ok" or "runs without it" in checks["nccl"]["detail"]
