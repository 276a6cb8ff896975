"""A learner's copy of the released course still works, and so do programs that read its JSON."""

import json

import pytest

import mplearn
from mplearn.course.outputs import refresh
from tests.release import programs
from tests.release.released import FOLDER, INTERFACE, files, unpack

KEYS = json.loads((FOLDER / "json_keys.json").read_text())


@pytest.fixture
def course(tmp_path):
    return unpack("course.zip", tmp_path)


def statuses(cli, notebooks):
    done = cli("check", *notebooks, "--json")
    return {entry["id"]: entry["status"] for entry in json.loads(done.stdout)["exercises"]}


def test_two_notebooks_solutions_pass(course, cli):
    changed_most = "solutions/04_column_and_row.ipynb", "solutions/11_long_context.ipynb"
    assert set(statuses(cli, changed_most).values()) == {"passed"}


@pytest.mark.full
def test_the_solutions_pass(course, cli):
    expected = dict.fromkeys(INTERFACE["exercises"], "passed")
    assert statuses(cli, files("solutions/", ".ipynb")) == expected


@pytest.mark.parametrize("command", KEYS, ids=lambda command: command.split()[0])
def test_json_has_the_same_keys(command, course, cli):
    done = cli(*command.split(), "--json")
    assert done.returncode == 0, done.stderr
    assert set(KEYS[command]) <= set(programs.keys_in(done.stdout))


@pytest.mark.full
@pytest.mark.parametrize("name", files("notebooks/", ".ipynb"))
def test_a_lesson_runs(name, course):
    refresh(course / name)  # which raises if a cell fails
    cells = json.loads((course / name).read_text())["cells"]
    assert all(cell["execution_count"] for cell in cells if cell["cell_type"] == "code")


@pytest.mark.full
@pytest.mark.parametrize("name", files("notebooks/scripts/", ".py"))
def test_a_script_runs(name, course):
    text = (course / name).read_text()
    short = [f"{flag}=2" for flag in ("--steps", "--epochs") if f'"{flag}"' in text]
    assert mplearn.run_script(course / name, 2, short).hazards == []
