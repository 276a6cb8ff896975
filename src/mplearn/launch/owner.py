"""A rank's end of the channel to the process that owns it."""

from __future__ import annotations

import _thread
import contextlib
import queue
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from mplearn.errors import Error
from mplearn.launch import messages
from mplearn.launch.family import await_the_end
from mplearn.launch.idle_threads import are_all_idle, working_threads
from mplearn.launch.messages import Blocked, Matched, PackedTensor, Position, Posted, Prompt, Reply
from mplearn.simulator.creation import NewGroup
from mplearn.simulator.network import PendingCall
from mplearn.torch_internals.operators import unobserved
from mplearn.tracing.locations import own_lines, walk

_PATIENCE_SECONDS = 1.0


class Owner:
    """A thread listens to the owner while the rank is busy or stuck.

    This is also the `Transport` of a simulated rank: the owner has the `Network`.
    """

    def __init__(self, channel: Connection) -> None:
        self.may_finish = threading.Event()
        self.spawned: list[Connection] = []  # each is closed when the ranks of one spawn have ended
        self._channel = channel
        self._sending = threading.Lock()
        self._unsent: list[object] = []
        self._in_calls: set[int] = set()  # the threads that wait
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._answered = threading.Condition()
        self._answers = 0
        self._unanswered: dict[int, PendingCall] = {}
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def tell(self, message: object) -> None:
        with self._sending:
            self._unsent.append(message)
            if not getattr(message, "can_wait", False):
                batch, self._unsent = self._unsent, []
                self._channel.send(batch if len(batch) > 1 else message)

    def ask(self, message: object) -> Any:
        self.tell(message)
        return self._replies.get()

    def input(self, prompt: object = "") -> str:
        if (line := self.ask(Prompt(str(prompt)))) is None:
            raise EOFError
        return line

    def post(self, call: PendingCall) -> None:
        self._unanswered[call.event.index] = call
        with unobserved():
            self.tell(Posted(call.event, tuple(map(PackedTensor.of, call.payload))))

    def wait(self, call: PendingCall) -> None:
        self._in_calls.add(threading.get_ident())
        idle_checks = 0  # two in a row, since a thread that was just woken still looks idle
        answers = self._answers  # read before `matched`, which the listener sets first
        while not call.matched:
            if self.is_alone() or idle_checks >= 2:
                self.tell(Blocked(call.event.index, answers))
            with self._answered:
                is_quiet = self._answers == answers and not self._answered.wait(
                    _PATIENCE_SECONDS / 2
                )
            is_idle = is_quiet and are_all_idle(self._listener, self._in_calls)
            idle_checks = idle_checks + 1 if is_idle else 0
            answers = self._answers
        self._in_calls.discard(threading.get_ident())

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
        """Whether the program has only this thread, so that a wait stops all of it."""
        return not working_threads(self._listener, self._in_calls)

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
            case Reply(value):
                self._replies.put(value)
            case messages.JOINED:
                self.spawned.pop(0).close()
            case messages.FINISH:
                self.may_finish.set()
            case messages.WHERE:
                self.tell(_position())


def _position() -> Position:
    frames = walk(sys._current_frames().get(threading.main_thread().ident or 0))
    in_c10d = any(f.f_code.co_filename.endswith("distributed_c10d.py") for f in frames)
    return Position(own_lines(frames), in_c10d)
