"""`./course`. The quick tests give it a Python whose pip only takes notes."""

import os
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request

import pytest

from tests.support import ROOT, eventually, is_listening, unused_port

FAKE_PYTHON = """#!/bin/sh
case "$2" in
  venv) rm -rf .venv; mkdir -p .venv/bin; cp "$0" .venv/bin/python; echo venv >>log ;;
  pip) echo pip >>log; [ -z "$INTERRUPT" ] || kill -9 $PPID ;;
  mplearn) echo "$@" >>log ;;
esac
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my course"
    folder.mkdir()
    for name in ("course", "requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    (tmp_path / "python").write_text(FAKE_PYTHON)
    (tmp_path / "python").chmod(0o755)
    return folder


def course(folder, *arguments, **variables):
    """The finished command, and what it had Python do."""
    (folder / "log").write_text("")
    environment = {**os.environ, "PYTHON": str(folder.parent / "python"), **variables}
    done = subprocess.run(
        [folder / "course", *arguments], env=environment, capture_output=True, text=True
    )
    return done, (folder / "log").read_text().splitlines()


def test_it_installs_only_when_something_has_changed(folder):
    assert course(folder, "setup")[1] == ["venv", "pip"]
    assert course(folder, "setup")[1] == []
    (folder / "requirements.txt").write_text("torch")
    assert course(folder, "setup")[1] == ["pip"]
    assert course(folder.rename(folder.with_name("moved")), "setup")[1] == ["venv", "pip"]


def test_an_interrupted_install_starts_afresh(folder):
    assert course(folder, "setup", INTERRUPT="yes")[0].returncode != 0
    done, steps = course(folder, "setup")
    assert (done.returncode, steps) == (0, ["venv", "pip"])


def test_lab_passes_arguments_on(folder):
    assert course(folder, "lab", "--port=9999")[1][-1] == "-m mplearn lab . --port=9999"


def test_the_gpu_tests_use_the_torch_at_hand_and_install_nothing(folder):
    (folder / "src").symlink_to(ROOT / "src")
    done, _ = course(folder, "test", "--gpu", "--backend=tpu", PYTHON=sys.executable, PYTHONPATH="")
    assert done.returncode == 2 and "--backend must be nccl" in done.stderr
    assert not (folder / ".venv").exists() and not (folder / "build").exists()


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine may have a GPU")
@pytest.mark.parametrize(
    ("probe", "installs"), [("exit 1", ["venv", "pip"]), ("echo psutil", ["pip"])]
)
def test_the_gpu_tests_install_what_is_missing_only_if_they_can_then_run(folder, probe, installs):
    answer = f"  *find_spec*) {probe} ;;\n  mplearn*)"
    (folder.parent / "python").write_text(FAKE_PYTHON.replace("  mplearn)", answer))
    done, steps = course(folder, "test", "--gpu")
    assert (done.returncode, steps) == (1, []) and "found no GPU" in done.stderr
    steps = course(folder, "test", "--gpu", "--backend", "gloo")[1]
    assert steps == [*installs, "-m mplearn.selftest --backend gloo"]


def test_mistakes_get_one_line(folder):
    for arguments, variables, status in [
        (["labs"], {}, 2),
        (["test", "-x"], {}, 2),
        (["setup"], {"PYTHON": "false"}, 1),
    ]:
        done, steps = course(folder, *arguments, **variables)
        assert (done.returncode, steps, done.stderr.count("\n")) == (status, [], 1)


@pytest.mark.full
def test_a_fresh_copy_installs_and_serves_the_lessons_behind_a_token(tmp_path):
    folder = tmp_path / "fresh copy"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__"))
    command = [folder / "course", "lab", "--no-browser", f"--port={unused_port()}"]
    environment = {**os.environ, "PYTHON": os.path.realpath(sys.executable)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as lab:
        try:
            addresses = (
                re.search(r"(http://127.0.0.1:[1-9]\d*)/\S*token=(\w+)", x) for x in lab.stderr
            )
            server, token = next(filter(None, addresses)).groups()
            port = int(server.rpartition(":")[2])
            assert eventually(lambda: is_listening(port))  # Jupyter prints its address first
            lesson = f"{server}/api/contents/notebooks/00_welcome.ipynb"
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert b"Welcome" in direct.open(f"{lesson}?token={token}").read()
            with pytest.raises(urllib.error.HTTPError, match="403"):
                direct.open(lesson)
        finally:
            lab.terminate()
    subprocess.run([folder / ".venv/bin/mplearn", "doctor"], check=True)
