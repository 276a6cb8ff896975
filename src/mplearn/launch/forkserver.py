"""A process that imports libraries, runs nothing, and forks a fresh child on request.

Starting Python and torch takes seconds, and forking a notebook's kernel can hang once it has run
backward. Forking this server takes milliseconds. It also sees to it that no child outlives its
owner: each child is on a leash, a socket whose other end closes when the owner lets go or dies.
"""

import atexit
import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import psutil  # type: ignore[import-untyped, unused-ignore]

from mplearn.launch.family import Family


@dataclass(eq=False)
class _Leashed:
    family: Family
    leash: Connection
    grace: float  # seconds between SIGTERM and SIGKILL
    deadline: float | None = None  # set once the owner has let go

    def stop(self) -> None:
        self.deadline = time.monotonic() + self.grace
        if self.grace:
            self.family.count()  # while the head is there to lead to them
            self.family.signal_head(signal.SIGTERM)

    def reap(self) -> bool:
        """If the child has ended, kill what it started, and tell its owner how it ended."""
        if self.deadline is not None and time.monotonic() >= self.deadline:
            self.family.kill()
        ended, status = os.waitpid(self.family.head.pid, os.WNOHANG)
        if ended:
            self.family.kill()
            with self.leash, contextlib.suppress(OSError):
                self.leash.send(os.waitstatus_to_exitcode(status))
        return bool(ended)


def serve(control: socket.socket) -> None:
    owner, has_owner = os.getppid(), True
    children: list[_Leashed] = []
    alarm, bell = socket.socketpair()  # wakes the loop when a child ends
    bell.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(bell.fileno())
    try:
        while has_owner or children:
            held = [child for child in children if child.deadline is None]
            sources: list[Any] = [alarm, *(child.leash for child in held), *[control] * has_owner]
            ready = wait(sources, 1.0)
            if alarm in ready:
                alarm.recv(4096)
            has_owner &= os.getppid() == owner  # a fork of the owner may keep its sockets open
            for child in held:
                if child.leash in ready or not has_owner:
                    child.stop()
            children = [child for child in children if not child.reap()]
            if has_owner and control in ready:
                message, descriptors, _, _ = socket.recv_fds(control, 1, 4)
                if has_owner := bool(message):
                    ours = [control, alarm, bell, *(child.leash for child in children)]
                    children.append(_fork(*descriptors, ours=ours))  # type: ignore[misc, arg-type]
    finally:
        for child in children:
            child.family.kill()


def _fork(channel: int, stdout: int, stderr: int, leash_end: int, ours: list[Any]) -> _Leashed:
    leash = Connection(leash_end)
    imports, grace = leash.recv()
    _import(imports)
    if (pid := os.fork()) == 0:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for other in (*ours, leash):
            other.close()
        _be_child(channel, stdout, stderr)
    for descriptor in (channel, stdout, stderr):
        os.close(descriptor)
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)  # so that whatever the child starts can be killed with it
    with contextlib.suppress(OSError):
        leash.send((pid, psutil.Process().memory_info().rss))
    return _Leashed(Family(pid), leash, grace)


def _import(modules: list[str]) -> None:
    gc.disable()  # imports make little garbage, and searching for it is a quarter of their time
    for module in modules:
        with contextlib.suppress(Exception):  # a child that needs it will say what is wrong
            importlib.import_module(module)
    gc.freeze()  # or a child's first collection would copy all of torch's objects
    gc.enable()


def _be_child(channel: int, stdout: int, stderr: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        for source, target in ((stdout, 1), (stderr, 2)):
            os.dup2(source, target)
            os.close(source)
        os.set_inheritable(channel, False)
        connection = Connection(channel)
        environment, folder, sys.path[:], sys.executable = connection.recv()
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        tempfile.tempdir = None  # to be found again, from the new environment
        atexit._clear()  # those are the server's
        connection.recv()(connection)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    _import(sys.argv[2:])
    serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
