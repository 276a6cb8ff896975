"""The package carries the course, and works from a new environment outside the checkout."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment.pop("MPLEARN_NO_PROGRESS")
    options |= {"env": environment, "text": True, "stdout": subprocess.PIPE, "check": True}
    return subprocess.run([*map(os.fspath, command)], **options).stdout


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_course_runs_a_lesson_and_its_checks(source, tmp_path):
    run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python, mplearn = tmp_path / "venv/bin/python", tmp_path / "venv/bin/mplearn"
    wanted = f"git+{(tmp_path / 'clone').as_uri()}"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, tmp_path / "clone")
        (wanted,) = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", "--constraint", ROOT / "requirements.txt", wanted)

    run(mplearn, "init", course := tmp_path / "my course")
    assert len(list(course.glob("notebooks/*.ipynb"))) == len(list(ROOT.glob("notebooks/*.ipynb")))
    run(mplearn, "outputs", "notebooks/04_column_and_row.ipynb", cwd=course)
    (course / "solutions/00_welcome.ipynb").replace(course / "exercises/00_welcome.ipynb")
    run(mplearn, "check", "exercises/00_welcome.ipynb", cwd=course)
    shown = json.loads(run(mplearn, "progress", "--json", cwd=course))
    assert shown["exercises"][0]["status"] == "passed"
    assert run(mplearn, "lab", "--version", cwd=course).startswith("4.")
    run(mplearn, "reset", "project_2", cwd=course)
    assert "1 passed" in run(mplearn, "check", "exercises/project", "--milestone", "1", cwd=course)
