"""Run one thread per rank, one at a time, in an order that never varies.

Only the rank that holds the baton runs. It hands the baton on when it must wait, to the next rank
in number order that can run. So if none can, the program is deadlocked, and that is known at once.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import heapq
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from mplearn.errors import Error
from mplearn.simulator.cores import Cores
from mplearn.tracing.failures import Failure, format_stack
from mplearn.tracing.locations import thread_lines
from mplearn.tracing.watchdog import EXPLAINING_SECONDS, Timeouts, Watchdog

_UNWIND_SECONDS = 1.0  # how long a stopped rank gets to leave its `finally` blocks


class Stopped(BaseException):
    """Unwinds a rank after the run has failed. `except Exception` does not catch it."""


class Scheduler:
    def __init__(
        self,
        world_size: int,
        body: Callable[[int], None],
        on_switch: Callable[[int], None],
        on_stuck: Callable[[], Error],
        outlived: Callable[[int], bool] = lambda rank: False,
    ) -> None:
        """`outlived` says whether the others run on for a while after a rank has raised."""
        self.holder = 0
        self.returned: set[int] = set()
        self.stopped = False
        self.watchdog = Watchdog(Timeouts())
        self._process = os.getpid()
        self._body, self._on_switch, self._on_stuck = body, on_switch, on_stuck
        self._outlived, self._deadline = outlived, float("inf")
        self._failure: BaseException | None = None
        self._this_round = list(range(1, world_size))  # heaps of the ranks that can run
        self._next_round: list[int] = []
        self._in_body: set[int] = set()
        self._cores = Cores()
        self._switching = threading.Lock()
        self._ended = threading.Event()
        self._gates = _closed_gates(world_size)
        # In the caller's context, by which Jupyter knows the cell that output and input belong to.
        self._threads = [
            threading.Thread(
                target=contextvars.copy_context().run,
                args=(self._live, rank),
                name=f"rank {rank}",
                daemon=True,
            )
            for rank in range(world_size)
        ]

    def run(self, limits: Timeouts, interrupted: Callable[[], bool]) -> None:
        """Run every rank to its end, or raise the first failure. No rank runs afterwards."""
        self.watchdog = Watchdog(limits)
        try:
            with self._cores.tied():
                for thread in self._threads:
                    thread.start()
            self._give_baton(0)
            modules = len(sys.modules)
            while not self._ended.wait(0.05):
                if modules < (modules := len(sys.modules)):  # an import is no stall, however slow
                    self.watchdog.note_progress()
                if interrupted():
                    rank, interrupt = self.holder, KeyboardInterrupt()
                    stack = format_stack(thread_lines(self._threads[rank].ident))
                    interrupt.add_note("\n".join([f"Rank {rank} was running.", *stack]))
                    raise interrupt
                if self._failure and (
                    time.monotonic() > self._deadline or self.watchdog.has_expired()
                ):
                    break
                if self.watchdog.has_expired():
                    rank = self.holder
                    raise self.watchdog.overrun(rank, thread_lines(self._threads[rank].ident))
        finally:
            self._stop_all()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Drop the callbacks, which lead back here, so that the run's memory is freed at once."""
        del self._body, self._on_switch, self._on_stuck, self._outlived
        self._failure = None

    def is_rank_thread(self) -> bool:
        """False on a thread or in a process that a rank has started, such as a data loader's."""
        return (
            threading.get_ident() == self._threads[self.holder].ident
            and os.getpid() == self._process
        )

    def wake(self, rank: int) -> None:
        heapq.heappush(self._this_round if rank > self.holder else self._next_round, rank)

    def sleep(self) -> None:
        """Let other ranks run until one of them wakes this one."""
        rank = self.holder
        self._hand_over()
        self._await_baton(rank)

    def let_others_run(self) -> None:
        if self._this_round or self._next_round:
            self.wake(self.holder)
            self.sleep()

    def fail(self, failure: BaseException) -> NoReturn:
        """End the run from inside a rank."""
        self._end(failure)
        raise Stopped

    def _live(self, rank: int) -> None:
        with contextlib.suppress(Stopped):
            self._await_baton(rank)
            try:
                self._in_body.add(rank)
                self._body(rank)
            except Stopped:
                return
            except BaseException as error:
                failure = Failure.of(rank, error).as_error()
                if self.stopped or not self._outlived(rank):
                    self.fail(failure)
                self._deadline = min(self._deadline, time.monotonic() + EXPLAINING_SECONDS)
                self._failure = self._failure or failure
            finally:
                self._in_body.discard(rank)
            self.returned.add(rank)
            if len(self.returned) == len(self._threads):
                self._end(None)
            else:
                self._hand_over()

    def _await_baton(self, rank: int) -> None:
        self._gates[rank].acquire()
        self._cores.untie()
        if self.stopped:
            raise Stopped

    def _hand_over(self) -> None:
        if not self._this_round:
            self._this_round, self._next_round = self._next_round, []
        if not self._this_round and not self.stopped:
            self.fail(self._on_stuck())
        with self._switching:
            if self.stopped:
                raise Stopped
            self._give_baton(heapq.heappop(self._this_round))

    def _give_baton(self, rank: int) -> None:
        self._on_switch(rank)
        self.holder = rank
        self._cores.pull(self._threads[rank].native_id)
        self._gates[rank].release()

    def _end(self, failure: BaseException | None) -> None:
        with self._switching:
            if not self.stopped:
                self.stopped, self._failure = True, self._failure or failure
                self._ended.set()

    def _stop_all(self) -> None:
        """Unwind the ranks one at a time, each with its own state in place."""
        busy = not self._ended.is_set()
        self._end(None)
        holder = self.holder
        self._join(holder, patience=0.05 if busy else _UNWIND_SECONDS)
        for rank, thread in enumerate(self._threads):
            if rank in self.returned:
                thread.join()
            elif thread.is_alive() and self._gates[rank].locked():
                self._give_baton(rank)
                if rank != holder:
                    self._join(rank, patience=_UNWIND_SECONDS)
        self._join(holder, patience=0.05)  # it may have wanted a lock that another rank held

    def _join(self, rank: int, patience: float) -> None:
        """Wait for a rank, then raise `Stopped` in it, again and again in case it is caught.

        A thread that is blocked in C (a long sleep, say) is left, and ends when that call returns.
        """
        thread = self._threads[rank]
        if thread.ident is None:
            return
        thread.join(patience)
        for attempt in range(25):
            if not thread.is_alive():
                return
            if rank in self._in_body:
                _raise_in(thread.ident, Stopped if attempt < 10 else _uncatchable(thread.ident))
            thread.join(0.02)


_raise_in = ctypes.PYFUNCTYPE(None, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


def _uncatchable(thread_id: int) -> type[Stopped]:
    """Catching it creates an instance, and that schedules a second `Stopped`, past the `except`."""
    again = staticmethod(functools.partial(_raise_in, thread_id, Stopped))
    return type("Stopped", (Stopped,), {"__init__": again})


def _closed_gates(count: int) -> list[threading.Lock]:
    gates = [threading.Lock() for _ in range(count)]
    for gate in gates:
        gate.acquire()
    return gates


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[Callable[[], bool]]:
    """Hold Ctrl-C back until the block ends. The block can ask whether there has been one."""
    caught: list[int] = []
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield lambda: False
        return
    signal.signal(signal.SIGINT, lambda number, _frame: caught.append(number))
    try:
        yield lambda: bool(caught)
    except KeyboardInterrupt:
        caught.clear()  # the block has acted on it
        raise
    finally:
        signal.signal(signal.SIGINT, previous)
        if caught:
            previous(signal.SIGINT, None)
