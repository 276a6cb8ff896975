"""A rank's end of the channel to the process that owns it."""

from __future__ import annotations

import _thread
import contextlib
import os
import queue
import sys
import threading
from multiprocessing.connection import Connection
from typing import NoReturn

from mplearn.errors import Error
from mplearn.launch import messages
from mplearn.launch.family import await_the_end
from mplearn.launch.messages import Blocked, Matched, PackedTensor, Position, Posted, Prompt, Typed
from mplearn.simulator.creation import NewGroup
from mplearn.simulator.network import PendingCall
from mplearn.torch_internals.operators import unobserved
from mplearn.tracing.locations import own_lines, walk

_PATIENCE_SECONDS = 1.0
# A thread whose innermost frame is in one of these files is waiting for another.
_WAITING_IN = tuple(
    os.sep + name
    for name in ("threading.py", "queue.py", "selectors.py", f"futures{os.sep}thread.py")
)


class Owner:
    """A thread listens to the owner while the rank is busy or stuck.

    This is also the `Transport` of a simulated rank: the owner has the `Network`.
    """

    def __init__(self, channel: Connection) -> None:
        self.may_finish = threading.Event()
        self.joined = threading.Semaphore(0)  # released at the end of each spawn
        self._channel = channel
        self._sending = threading.Lock()
        self._typed: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._answered = threading.Condition()
        self._answers = 0
        self._unanswered: dict[int, PendingCall] = {}
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def tell(self, message: object) -> None:
        with self._sending:
            self._channel.send(message)

    def input(self, prompt: object = "") -> str:
        self.tell(Prompt(str(prompt)))
        if (line := self._typed.get()) is None:
            raise EOFError
        return line

    def post(self, call: PendingCall) -> None:
        self._unanswered[call.event.index] = call
        with unobserved():
            self.tell(Posted(call.event, tuple(map(PackedTensor.of, call.payload))))

    def wait(self, call: PendingCall) -> None:
        # The lock is let go before each message: the listener needs it to keep the channel moving.
        quiet_seconds = 0.0
        while True:
            answers = self._answers
            if call.matched:
                return
            if self.is_alone() or quiet_seconds > _PATIENCE_SECONDS:
                self.tell(Blocked(call.event.index, answers))
            with self._answered:
                timed_out = self._answers == answers and not self._answered.wait(_PATIENCE_SECONDS)
            quiet_seconds = quiet_seconds + _PATIENCE_SECONDS if timed_out and _all_wait() else 0.0

    def poll(self, call: PendingCall) -> None:
        with self._answered:
            self._answered.wait_for(lambda: call.matched, 0.001)

    def create(self, group: NewGroup) -> None:
        self.tell(group)

    def fail(self, error: Error) -> NoReturn:
        self.tell(error)
        self.may_finish.wait()
        await_the_end()

    def is_alone(self) -> bool:
        """Whether the program has only one thread, so that a wait stops all of it."""
        return threading.active_count() == 2

    def _listen(self) -> None:
        modules = len(sys.modules)
        with contextlib.suppress(EOFError, OSError):
            while True:
                if self._channel.poll(_PATIENCE_SECONDS / 4):
                    self._hear(self._channel.recv())
                elif modules != (modules := len(sys.modules)):
                    # From a new thread, since this one must read on if the channel is full.
                    _thread.start_new_thread(self.tell, (messages.IMPORTING,))
        await_the_end()

    def _hear(self, message: object) -> None:
        match message:
            case Matched(index, result, source):
                call = self._unanswered.pop(index)
                call.result, call.source = result.open() if result else None, source
                with self._answered:
                    call.matched = True
                    self._answers += 1
                    self._answered.notify_all()
            case Typed(line):
                self._typed.put(line)
            case messages.JOINED:
                self.joined.release()
            case messages.FINISH:
                self.may_finish.set()
            case messages.WHERE:
                self.tell(_position())


def _all_wait() -> bool:
    """Whether every other thread that the process would wait for at its exit is idle."""
    frames, me = sys._current_frames(), threading.current_thread()
    others = [t.ident for t in threading.enumerate() if not t.daemon and t is not me]
    return all(frames[t].f_code.co_filename.endswith(_WAITING_IN) for t in others if t in frames)


def _position() -> Position:
    frames = walk(sys._current_frames().get(threading.main_thread().ident or 0))
    in_c10d = any(f.f_code.co_filename.endswith("distributed_c10d.py") for f in frames)
    return Position(own_lines(frames), in_c10d)
