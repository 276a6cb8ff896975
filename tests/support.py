"""Helpers that several test modules share."""

import contextlib
import inspect
import os
import random
import socket
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent


def line_of(function, fragment):
    """ "file.py:12" for the first line of `function` that holds `fragment`."""
    lines, start = inspect.getsourcelines(function)
    offset = next(i for i, line in enumerate(lines) if fragment in line)
    return f"{Path(inspect.getfile(function)).name}:{start + offset}"


def one_line(text):
    return " ".join(str(text).split())


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12)


def examples(count):
    """How many cases Hypothesis tries. `--full` doubles it."""
    return count * int(os.environ.get("MPLEARN_EXAMPLES", "1"))


def is_alive(pid):
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def unused_port():
    """A free port that stays free: it is below those that the system hands out for port 0."""
    while True:
        port = random.SystemRandom().randrange(10_000, 29_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def leave_pid(folder):
    (Path(folder) / f"{os.getpid()}.pid").touch()


def pids_in(folder):
    return [int(path.stem) for path in Path(folder).glob("*.pid")]
