"""Calls that act on a whole process, made to act on one simulated rank instead."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import pdb
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

from mplearn.simulator.scheduler import Scheduler, Stopped
from mplearn.torch_internals.patching import patched
from mplearn.tracing.locations import is_installed, owner_of
from mplearn.tracing.output import LabelledOutput
from mplearn.tracing.watchdog import Timeouts

_NAP_SECONDS = 0.05  # a stopped rank must not sleep on


class ProcessCalls:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._exit_handlers: defaultdict[int, list[Callable[[], object]]] = defaultdict(list)
        self._real_sleep, self._real_register = time.sleep, atexit.register

    @contextlib.contextmanager
    def redirected(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, name, on_a_rank in (
                (time, "sleep", self._sleep),
                (os, "_exit", _exit),
                (signal, "signal", lambda number, handler: signal.SIG_DFL),  # no signal comes
                (atexit, "register", self._at_exit),
                (sys, "breakpointhook", self._breakpoint),
                (pdb, "set_trace", self._breakpoint),
            ):
                stack.enter_context(
                    patched(owner, name, self._switch(on_a_rank, getattr(owner, name)))
                )
            yield

    def run_exit_handlers(self, rank: int) -> None:
        for handler in reversed(self._exit_handlers.pop(rank, [])):
            handler()

    def _switch(self, on_a_rank: Callable[..., Any], elsewhere: Callable[..., Any]) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return (on_a_rank if self._scheduler.is_rank_thread() else elsewhere)(*args, **kwargs)

        return call

    def _sleep(self, seconds: float) -> None:
        """The others run meanwhile, as real ranks would: this one may be polling for their file."""
        end = time.monotonic() + seconds
        self._scheduler.let_others_run()
        while (left := end - time.monotonic()) > 0:
            if self._scheduler.stopped:
                raise Stopped
            self._real_sleep(min(left, _NAP_SECONDS))

    def _at_exit(self, handler: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2).f_code.co_filename
        if owner_of(caller) != "user" or is_installed(caller):  # a package that all ranks share
            return self._real_register(handler, *args, **kwargs)
        self._exit_handlers[self._scheduler.holder].append(
            functools.partial(handler, *args, **kwargs)
        )
        return handler

    def _breakpoint(self, *args: Any, **kwargs: Any) -> None:
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            self._scheduler.watchdog.limits = Timeouts()  # a person takes as long as they like
            RankDebugger(self._scheduler.holder).set_trace(sys._getframe(2))


def _exit(status: int) -> NoReturn:
    raise SystemExit(status)  # the real one would end every rank, and the notebook with them


class RankDebugger(pdb.Pdb):
    """Its prompt names the rank."""

    @classmethod
    def install(cls, rank: int) -> None:
        """For a rank that has the process to itself. `breakpoint` calls `pdb.set_trace`."""
        pdb.set_trace = lambda **_: cls(rank).set_trace(sys._getframe(1))

    def __init__(self, rank: int) -> None:
        self._terminal = sys.stdout.target if isinstance(sys.stdout, LabelledOutput) else sys.stdout
        super().__init__(stdout=self._terminal, nosigint=True)
        self.prompt, self.use_rawinput = f"(rank {rank}) ", True

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        with contextlib.redirect_stdout(self._terminal):  # a prompt is no whole line
            super().interaction(frame, traceback)
