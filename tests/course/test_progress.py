"""`mplearn init`, `progress` and `reset`: nothing that a learner made is lost."""

import json
import re
import shutil
import subprocess
import sys

import pytest

import mplearn
from mplearn.cli import learning
from mplearn.course import installing, progress
from mplearn.course.exercises import EXERCISES
from mplearn.course.folders import find_course
from tests.course.answers.welcome import CORRECT, WRONG
from tests.support import ROOT

FIRST, SECOND, *_ = EXERCISES
NOTEBOOK = "exercises/00_welcome.ipynb"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    installing.install(folder := tmp_path_factory.mktemp("course"))
    return folder


@pytest.fixture
def course(original, tmp_path, monkeypatch):
    monkeypatch.delenv(progress.OFF_VARIABLE)
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "my course") / "exercises")
    return tmp_path / "my course"


def test_init_gives_every_lesson_and_all_that_they_link_to(course):
    lessons = {path.name for path in ROOT.glob("notebooks/*.ipynb")}
    for folder in ("notebooks", "exercises", "solutions"):
        assert {path.name for path in (course / folder).glob("*.ipynb")} == lessons
    for path in course.glob("*/*.ipynb"):
        links = re.findall(r"\]\((?!http|#)([\w./-]+\.\w+)[)#]", path.read_text())
        assert [link for link in links if not (path.parent / link).exists()] == []


def test_a_learners_commands_import_nothing_slow(tmp_path):
    code = """
import os, sys
from mplearn.cli import app
os.chdir(sys.argv[1])
for line in "--help", "init .", "progress", "reset 4", "exercises":
    app(line.split(), standalone_mode=False)
assert not {"torch", "numpy", "nbformat", "matplotlib", "IPython"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT / "src", check=True)


def test_init_keeps_what_was_changed_and_updates_the_rest(course, monkeypatch):
    (course / NOTEBOOK).write_text("my answers")
    (course / "docs/course.md").unlink()
    newer = [(NOTEBOOK, b'{"cells": []}'), ("docs/gpus.md", b"new"), ("docs/course.md", b"new")]
    monkeypatch.setattr(installing, "_files", lambda solutions: newer)
    done = installing.install(course)
    assert (done.kept, done.written) == ([NOTEBOOK], ["docs/gpus.md", "docs/course.md"])
    assert (course / NOTEBOOK).read_text() == "my answers"

    (course / ".mplearn/installed.json").write_text("{half")
    newer[1] = "docs/gpus.md", b"newer still"
    assert installing.install(course).kept == [NOTEBOOK, "docs/gpus.md"]


def test_a_hand_out_has_no_answers_and_can_still_be_reset(tmp_path, original):
    installing.install(tmp_path, solutions=False)
    assert not any("BEGIN SOLUTION" in path.read_text() for path in tmp_path.rglob("*.ipynb"))
    (tmp_path / NOTEBOOK).unlink()
    assert installing.reset(tmp_path, "0") == (tmp_path / NOTEBOOK, None)
    with pytest.raises(mplearn.UsageError, match="has solutions already"):
        installing.install(original, solutions=False)


def test_a_check_is_recorded_and_a_pass_stays(course, capsys):
    def fail():
        with pytest.raises(mplearn.CheckFailed):
            mplearn.check(FIRST, WRONG[FIRST][0][0])

    fail()
    assert progress.read(course) == {FIRST: "failed"}
    mplearn.check(FIRST, CORRECT[FIRST][0])
    fail()
    capsys.readouterr()
    learning.progress(as_json=True)
    shown = json.loads(capsys.readouterr().out)
    assert (shown["exercises"][0]["status"], shown["next"]) == ("passed", SECOND)
    learning.progress()
    assert f"1 of {len(EXERCISES) + 7} passed" in capsys.readouterr().out


def test_running_the_solutions_is_no_progress(course):
    for folder in ("solutions", "notebooks/scripts", ".."):
        progress.record(FIRST, "passed", course / folder)
    assert progress.read(course) == {}


def test_the_log_survives_two_writers_and_a_kill(course):
    script = (
        "import runpy, sys, pathlib, types\n"
        "sys.modules['mplearn'] = package = types.ModuleType('mplearn')\n"  # without torch
        "sys.modules['mplearn.course'] = part = types.ModuleType('mplearn.course')\n"
        f"package.__path__, part.__path__ = [{str(ROOT / 'src/mplearn')!r}], "
        f"[{str(ROOT / 'src/mplearn/course')!r}]\n"
        "from mplearn.course.progress import append\n"
        "for i in range(300): append(pathlib.Path('..'), f'{sys.argv[1]}{i}', 'passed')"
    )
    (course / progress.LOG).write_text('\n{"format": 1, "exercise": "cut sho')
    writers = [subprocess.Popen([sys.executable, "-c", script, name]) for name in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert set(progress.read(course)) == {f"{name}{i}" for name in "ab" for i in range(300)}


def test_format_1_opens_and_a_newer_one_is_refused(course):
    line = (
        '\n{"format": 1, "exercise": "x", "status": "passed", "time": "2026-12-25T09:00:00+00:00"}'
    )
    (course / progress.LOG).write_text(line)
    assert progress.read(course) == {"x": "passed"}
    (course / progress.LOG).write_text(line + '\n{"format": 2}')
    with pytest.raises(mplearn.UsageError, match="newer mplearn"):
        progress.read(course)


def test_reset_keeps_every_old_version(course):
    fresh = (course / NOTEBOOK).read_bytes()
    progress.append(course, SECOND, "passed")
    for number, name in enumerate(["00", "welcome", "00_welcome.ipynb", FIRST], 1):
        progress.append(course, FIRST, "passed")
        (course / NOTEBOOK).write_text(name)
        learning.reset(name)
        assert (course / f"exercises/backups/00_welcome.{number}.ipynb").read_text() == name
        assert (course / NOTEBOOK).read_bytes() == fresh
        assert progress.read(course) == {FIRST: "not_started", SECOND: "passed"}
    for name in ("99", ""):
        with pytest.raises(mplearn.UsageError, match="no lesson"):
            learning.reset(name)


def test_the_course_is_found_from_inside_and_from_beside_it(course, tmp_path):
    assert find_course(course / "notebooks") == find_course(tmp_path) == course
    (tmp_path / "other/.mplearn").mkdir(parents=True)
    with pytest.raises(mplearn.UsageError, match="Go into my course or other"):
        find_course(tmp_path)
