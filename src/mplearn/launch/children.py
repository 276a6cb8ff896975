"""The one way to start, follow and end a process: a rank, torchrun, or a notebook being checked.

Each is forked by the fork server, which kills it and all that it started if its owner goes.
"""

import codecs
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Self

from mplearn.errors import Error
from mplearn.launch.backends import python_environment
from mplearn.launch.family import Family
from mplearn.simulator.scheduler import deferred_interrupt

_SERVER_VARIABLES = {
    # A thread pool, CUDA and a window do not survive a fork, so no import may start one.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "MPLBACKEND": "Agg",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
    "PYTHONIOENCODING": "utf-8",
}
_SECONDS_TO_DIE = 10.0


class _Server:
    def __init__(self, imports: Sequence[str]) -> None:
        self.owner = os.getpid()
        self.control, theirs = socket.socketpair()
        command = [sys.executable, "-uP", "-m", "mplearn.launch.forkserver"]
        with theirs:
            self.process = subprocess.Popen(
                [*command, str(theirs.fileno()), *imports],
                env=python_environment() | _SERVER_VARIABLES,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is the owner's to handle
            )

    def failure(self) -> Error:
        assert self.process.stderr
        reason = self.process.stderr.read().decode(errors="replace")
        return Error(f"Could not start worker processes. Run `mplearn doctor`.\n{reason}")


_server: _Server | None = None
_starting = threading.RLock()


def start_server(imports: Sequence[str] = ()) -> _Server:
    """Unless it is running. It imports those modules while the caller goes on."""
    global _server
    with _starting:
        if _server is None or _server.owner != os.getpid() or _server.process.poll() is not None:
            _server = _Server(imports)
        return _server


def _request_fork(descriptors: list[int]) -> _Server:
    """Hand the descriptors over to the server, which is started if need be."""
    try:
        with _starting:
            server = start_server()
            with contextlib.suppress(BrokenPipeError):  # the missing reply will show it
                socket.send_fds(server.control, [b"?"], descriptors)
            return server
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


class _Output:
    """The reading end of a process's stdout or stderr."""

    def __init__(self, descriptor: int, target: Any) -> None:
        os.set_blocking(descriptor, False)
        self.is_open = True
        self._descriptor, self._target = descriptor, target
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def fileno(self) -> int:
        return self._descriptor

    def pass_on(self) -> None:
        """Copy what has been written so far to the target."""
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._descriptor, 1 << 20)
            self.is_open = bool(data)
            self._target.write(self._decoder.decode(data))
            self._target.flush()


class Child:
    """A fresh process in this folder, environment and import path, which runs `task(channel)`.

    imports: modules for the server to import first, once for this child and all later ones.
    grace: seconds between SIGTERM and SIGKILL. With 0 the child is killed outright.
    """

    def __init__(
        self,
        task: Callable[[Connection], object],
        variables: Mapping[str, str],
        stdout: Any,
        stderr: Any,
        imports: Sequence[str],
        grace: float = 0.0,
    ) -> None:
        (self.channel, their_channel), (self._leash, their_leash) = Pipe(), Pipe()
        (out, their_out), (err, their_err) = os.pipe(), os.pipe()
        self._outputs = [_Output(out, stdout), _Output(err, stderr)]
        self._grace = grace
        self._exit_code: int | None = None
        try:
            with their_channel, their_leash:
                self._leash.send((imports, grace))
                channel, leash = os.dup(their_channel.fileno()), os.dup(their_leash.fileno())
            server = _request_fork([channel, their_out, their_err, leash])
            try:
                pid, self.inherited_bytes = self._leash.recv()
            except (EOFError, OSError):
                raise server.failure() from None
            self.family = Family(pid)
            self.tell(({**os.environ, **variables}, os.getcwd(), sys.path, sys.executable))
            self.tell(task)
        except BaseException:
            self._close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        end_all([self])

    def tell(self, message: object) -> None:
        with contextlib.suppress(OSError):  # if it has gone, reading its channel will show that
            self.channel.send(message)

    def wait(self, seconds: float) -> int | None:
        """Its exit code, or None if it has not ended in that time."""
        if not self._leash.closed and _follow([self], [self._leash], seconds):
            with self._leash, contextlib.suppress(EOFError, OSError):  # the server may have died
                self._exit_code = self._leash.recv()
        return self._exit_code

    def ending(self) -> str:
        """End the process if need be, and say how it went: "exited with status 3"."""
        self.wait(1.0)  # its channel closes a moment before it has gone
        end_all([self])
        if self._exit_code is None:
            return "vanished"
        if self._exit_code >= 0:
            return f"exited with status {self._exit_code}"
        return f"was killed by {signal.Signals(-self._exit_code).name}"

    def _close(self) -> None:
        self._leash.close()
        self.channel.close()
        while self._outputs:
            output = self._outputs.pop(0)
            output.pass_on()
            os.close(output.fileno())


def end_all(children: Sequence[Child]) -> None:
    """Kill the processes and all that they started, and pass on the rest of their output."""
    living = [child for child in children if not child.channel.closed]
    with deferred_interrupt():
        for child in living:
            with contextlib.suppress(OSError):
                child._leash.send(None)
        for child in living:
            if child.wait(child._grace + _SECONDS_TO_DIE) is None:  # the server is busy or dead
                child.family.kill()
            child._close()


def listen(children: Sequence[Child], seconds: float) -> list[Child]:
    """Those that have sent a message or gone, as soon as there is one. None, after `seconds`."""
    ready = _follow(children, [child.channel for child in children], seconds)
    return [child for child in children if child.channel in ready]


def _follow(children: Sequence[Child], sources: list[Any], seconds: float) -> list[Any]:
    """Pass on the children's output until one of the sources can be read, or time is up."""
    deadline = time.monotonic() + seconds
    while True:
        outputs: list[Any] = [each for child in children for each in child._outputs if each.is_open]
        ready: list[Any] = wait([*outputs, *sources], min(deadline - time.monotonic(), 1.0))
        for output in outputs:
            if output in ready:
                output.pass_on()
        if (found := [each for each in sources if each in ready]) or time.monotonic() >= deadline:
            return found
