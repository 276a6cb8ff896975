"""A command that is refused does not wait for torch."""

import subprocess
import sys

from mplearn.launch.backends import python_environment

REFUSED = [
    "run absent.py",
    "run -n 0 a.py",
    "run -n 5000 a.py",
    "run --backend mpi a.py",
    "run --timeout 0 a.py",
    "run --nodes 3 a.py",
    "run --seed -1 a.py",
    "run --hardware abacus a.py",
    "run --backend gloo --measure a.py",
    "check absent.ipynb",
    "check a.py",
    "check --timeout 0 a.py",
    "check --backend mpi a.py",
    "grade absent --csv m.csv",
    "grade class --csv a.py",
    "grade class --csv m.csv --seed -1",
    "grade class --csv m.csv --lesson 99",
    "grade class --csv m.csv --exercise absent",
]
PROGRAM = """
import sys, mplearn, mplearn.cli
for command in sys.argv[1:]:
    try:
        mplearn.cli.app(command.split(), standalone_mode=False)
    except mplearn.UsageError:
        print(command, "torch" in sys.modules)
"""


def test_a_bad_flag_or_file_is_refused_without_torch(tmp_path):
    (tmp_path / "a.py").touch()
    (tmp_path / "class" / "ada").mkdir(parents=True)
    command = [sys.executable, "-c", PROGRAM, *REFUSED]
    printed = subprocess.check_output(command, cwd=tmp_path, env=python_environment(), text=True)
    assert printed.splitlines() == [f"{command} False" for command in REFUSED]
