"""The stand-in must not hide what a real Python would do."""

import os
import signal
import subprocess
import sys

import pytest
import torch.distributed as dist

import mplearn
from tests.support import eventually, is_alive
from tests.warm.plugin import warm_python

PROGRAM = """\
import atexit, os, sys
atexit.register(print, "at exit")
unclosed = open("unclosed.txt", "w")
unclosed.write("kept")
cycle = [unclosed]
print(__name__, sys.argv[1:], sys.path[0], os.getcwd(), os.environ["WORD"], input())
sys.exit(3)
"""


@pytest.mark.parametrize("command", [["program.py"], ["-m", "program"], ["-u", "-c", PROGRAM]])
def test_it_starts_and_ends_as_python_does(command, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    options = {"cwd": tmp_path, "env": os.environ | {"WORD": "é"}, "input": b"typed\n"}
    for python in (warm_python(), sys.executable):
        done = subprocess.run([python, *command, "a b", "-x"], capture_output=True, **options)
        folder = "" if "-c" in command else tmp_path
        assert (
            done.stdout.decode() == f"__main__ ['a b', '-x'] {folder} {tmp_path} é typed\nat exit\n"
        )
        assert (done.returncode, (tmp_path / "unclosed.txt").read_text()) == (3, "kept")
        (tmp_path / "unclosed.txt").unlink()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_the_program(number):
    code = "import os, time; print(os.getpid(), flush=True); time.sleep(60)"
    with subprocess.Popen([warm_python(), "-c", code], stdout=subprocess.PIPE) as process:
        pid = int(process.stdout.readline())
        process.send_signal(number)
    assert process.returncode == -number
    assert eventually(lambda: not is_alive(pid))


@pytest.mark.parametrize(
    ("flags", "variables"), [(["-X", "dev"], {}), ([], {"PYTHONHASHSEED": "7"})]
)
def test_what_a_fork_cannot_honour_gets_a_fresh_python(flags, variables):
    code = "import sys; sys.exit('torch' in sys.modules)"
    subprocess.run([warm_python(), *flags, "-c", code], env=os.environ | variables, check=True)


def test_a_ranks_stack_has_no_line_of_the_server():
    run = mplearn.run(lambda: dist.barrier(), 1, backend="gloo")
    assert [line.file for line in run.trace[0][0].stack] == [__file__]
