"""Start the server for a test run, and have the notebooks' kernels use it."""

import contextlib
import os
import py_compile
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from mplearn.launch import children
from mplearn.launch.backends import gpu_count, python_environment

HERE = Path(__file__).parent
VARIABLE = "MPLEARN_TEST_PYTHON"  # by which xdist's workers find the stand-in


@contextlib.contextmanager
def serving():
    """Gives the stand-in's path at once. Its first callers wait until the server is ready."""
    environment = python_environment() | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    honoured = [f"{name}={value}" for name, value in environment.items() if name[:6] == "PYTHON"]
    honoured += environment.get("PYTHONPATH", "").split(os.pathsep)
    honoured += ["PYTHONIOENCODING=utf-8", "PYTHONUNBUFFERED=1"]
    with (
        tempfile.TemporaryDirectory(prefix="warm-") as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        address, python = f"{folder}/socket", Path(folder, "python")
        listener.bind(address)
        listener.listen(128)
        client = [sys.executable, "-ISB", str(HERE / "client.py"), address, "\n".join(honoured)]
        python.write_text(f'#!/bin/sh\nexec {shlex.join(client)} "$@"\n')
        python.chmod(0o700)
        # The server's frames lie under a fork's. By this name they are Python's, not the program's.
        server = py_compile.compile(HERE / "server.py", f"{folder}/server.pyc", "<frozen warm>")
        command = [sys.executable, "-P", server, str(listener.fileno()), python]
        options = {"env": environment, "pass_fds": [listener.fileno()], "process_group": 0}
        with subprocess.Popen(command, stdin=subprocess.PIPE, **options):
            listener.close()
            yield str(python)


def pytest_configure(config):
    # CUDA does not survive a fork, and --full wants every process to be the real thing.
    can_fork = sys.platform == "linux" and not gpu_count() and not config.getoption("--full", False)
    if can_fork and not hasattr(config, "workerinput"):
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        os.environ[VARIABLE] = stack.enter_context(serving())


def warm_python():
    return os.environ.get(VARIABLE, sys.executable)


@pytest.fixture
def warm(monkeypatch):
    """Every Python that this test starts, through mplearn or by `sys.executable`, is a warm one."""
    monkeypatch.setattr(sys, "executable", warm_python())


@pytest.fixture(scope="session", autouse=True)
def warm_fork_server():
    """mplearn's own fork server, from which ranks and graders come, is a warm Python too."""

    def start(imports, real=children._Server):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "executable", warm_python())
            return real(imports)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(children, "_Server", start)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    """nbval starts a notebook's kernel as it sets up the first cell."""
    with pytest.MonkeyPatch.context() as patch:
        if item.path.suffix == ".ipynb":
            from tests.warm.kernels import NotebookKernel

            patch.setattr(sys, "executable", warm_python())
            patch.setattr("nbval.kernel.KernelManager", NotebookKernel)
        return (yield)
