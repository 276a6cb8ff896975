import csv
import json
import sys

import pytest

from mplearn.cli import main
from mplearn.errors import RankError
from mplearn.profiling import measuring


@pytest.fixture
def profile(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, which saves importing torch each time."""
    monkeypatch.chdir(tmp_path)

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["mplearn", "profile", *arguments.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_every_output_says_predicted(profile, tmp_path):
    status, out, err = profile("mlp --ranks 1,2 --hardware h100 --csv a.csv --plot a.svg")
    assert status == 0 and out.startswith("Predicted for H100 GPUs, not measured.")
    assert err.splitlines() == ["[1/2] predicting mlp ranks=1", "[2/2] predicting mlp ranks=2"]
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert [(row["ranks"], row["time_source"]) for row in rows] == [
        ("1", "predicted"),
        ("2", "predicted"),
    ]
    assert "predicted forward" in (tmp_path / "a.svg").read_text()


def test_json_is_all_that_stdout_holds(profile):
    status, out, _ = profile("attention --ranks 2,5 --dtype float32,bfloat16 --json")
    report = json.loads(out)
    wide, narrow = report["rows"]
    assert status == 0 and wide["forward_sent_bytes"] == 2 * narrow["forward_sent_bytes"] > 0
    assert [point["ranks"] for point in report["skipped"]] == [5, 5]


@pytest.mark.parametrize(
    ("trouble", "status"), [(RankError("Broke."), 1), (KeyboardInterrupt, 130)]
)
def test_trouble_keeps_the_rows_so_far(profile, tmp_path, monkeypatch, trouble, status):
    simulate = measuring.simulate

    def fail_on_two(point, *rest):
        if point.ranks == 2:
            raise trouble
        return simulate(point, *rest)

    monkeypatch.setattr(measuring, "simulate", fail_on_two)
    assert profile("mlp --ranks 1,2 --csv a.csv")[0] == status
    assert len((tmp_path / "a.csv").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("conv", "Choose from embedding"),
        ("--ranks 1,,2", "--ranks"),
        ("--hidden 1.5", "--hidden"),
        ("--batch 0", "batch"),
        ("--vocab 99999999999999999999", "vocab"),
        ("--dtype int8", "dtype"),
        ("--backend mpi", "Unknown backend"),
        ("--hardware v100", "hardware"),
        ("--hardware h100 --backend gloo", "hardware is for predictions"),
        ("--repeats 0", "repeats"),
        ("--timeout nan", "timeout"),
        ("layer --ranks 5,7", "12 heads cannot be split"),
        ("embedding --vocab 2 --ranks 3", "too small"),
        ("--batch 1,2,3,4,5 --seq 1,2,3,4,5", "375 points"),
        ("mlp --ranks 1024 --batch 1,2,3,4,5", "5,120 layers"),
        ("mlp --ranks 65 --backend gloo", "at most 64 processes"),
        ("gpt --hidden 98304 --layers 1000 --backend gloo", "this machine has"),
        ("--csv kept.png", "overwrite"),
        ("--csv new.csv --plot kept.png", "overwrite"),
        ("--csv nowhere/a.csv", "--csv cannot write"),
        ("--plot a.txt", "--plot"),
        ("--csv a.png --plot ./a.png", "both name"),
    ],
)
def test_a_bad_flag_gets_one_line_before_any_work(profile, tmp_path, arguments, cause):
    (tmp_path / "kept.png").write_text("mine")
    status, out, err = profile(arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kept.png", "mine")]
