"""The handles that ranks get back from their calls, and the futures that those give out."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mplearn.simulator.network import PendingCall
from mplearn.torch_internals.function_modes import storage_of
from mplearn.torch_internals.operators import at_end_of_backward, in_backward, in_final_callback
from mplearn.tracing.hazards import Hazard

_RETIRED_HANDLES = 256


class Handle(dist.Work):
    """What an asynchronous call returns. Results arrive at `wait()` and never before, so that a
    forgotten wait gives wrong numbers every time rather than now and then."""

    def __init__(self, table: HandleTable, calls: list[PendingCall]) -> None:
        super().__init__()
        self.calls, self._table = calls, table
        self._waited = False
        self.future: torch.futures.Future[list[Tensor]] | None = None
        self._results: list[Tensor] | None = [t for call in calls for t in call.outputs]

    def wait(self, timeout: Any = None) -> bool:
        event = self.calls[0].event
        if self._waited and event.is_transfer:
            message = f"The handle of this {event.call} is waited on twice."
            fails_on = "gloo, where the second wait hangs"
            fix = "Wait on each handle exactly once."
            self._table.report(Hazard.at(event, "waited_twice", message, fails_on, fix))
        self._waited = True
        self._table.release(self)
        self.finish(on_host=bool(timeout))
        return True

    def finish(self, on_host: bool = False) -> None:
        for call in self.calls:
            self._table.wait_for(call, on_host)
        future, results = self.future, self._results
        self.future = None
        if self.calls[0].event.by_torch:
            self._results = None  # the program never sees this handle, so free its buffers
            self._table.retire(self, results or [])
        if future is not None:
            future.set_result(results or [])

    def is_completed(self) -> bool:
        for call in self.calls:
            if not call.matched:
                self._table.poll(call)
        if self.is_matched():
            self.finish(on_host=True)
        return self.is_matched()

    def is_matched(self) -> bool:
        return all(call.matched for call in self.calls)

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        if self.future is not None:
            return self.future
        event = self.calls[0].event
        if not event.by_torch and (event.is_transfer or event.kind == "reduce_scatter"):
            message = f"The handle of this {event.call} is asked for a future."
            fails_on = "gloo, which has none for it"
            fix = "Keep the handle, and call `.wait()` on it."
            self._table.report(Hazard.at(event, "unsupported", message, fails_on, fix))
        future = self.future = torch.futures.Future()
        if self.calls[0].delivered:
            self.finish()
        else:
            self._table.promise(self)
        return future

    def result(self) -> list[Tensor]:
        return self._results or []

    def is_success(self) -> bool:
        return True

    def _source_rank(self) -> int:
        return self.calls[0].source

    source_rank = _source_rank


class HandleTable:
    """One rank's handles that are still needed."""

    def __init__(
        self,
        wait_for: Callable[[PendingCall, bool], None],
        poll: Callable[[PendingCall], None],
        report: Callable[[Hazard], None],
    ) -> None:
        self.wait_for, self.poll, self.report = wait_for, poll, report
        self._promised: list[Handle] = []
        # C++ holds a handle without keeping its Python half alive. A program's own call needs that
        # only until the handle reaches it, but DDP and DTensor keep theirs in C++.
        self._kept_by_torch: set[Handle] = set()
        self._retired: deque[Handle] = deque(maxlen=_RETIRED_HANDLES)
        self._programs: weakref.WeakSet[Handle] = weakref.WeakSet()
        self._newest: dict[int, Handle] = {}  # by thread

    def keep(self, handle: Handle) -> Handle:
        if handle.calls[0].event.by_torch:
            self._kept_by_torch.add(handle)
        else:
            self._newest[threading.get_ident()] = handle
            if not handle.calls[0].event.blocking:
                self._programs.add(handle)
        return handle

    def retire(self, handle: Handle, results: list[Tensor]) -> None:
        """One of torch's has finished. C++ may use it a little longer, and wait for each result."""
        if handle in self._kept_by_torch:
            self._kept_by_torch.discard(handle)
            self._retired.append(handle)
            for storage in map(storage_of, results if len(results) > 1 else ()):
                if storage is not None:
                    storage.mplearn_handle = handle

    def within_reach(self) -> set[PendingCall]:
        """The program's asynchronous calls that it can still wait for."""
        return {call for handle in list(self._programs) for call in handle.calls}

    def release(self, handle: Handle) -> None:
        """The program has got its handle, so the handle and its buffers live no longer than that."""
        if self._newest.get(threading.get_ident()) is handle:
            del self._newest[threading.get_ident()]

    def promise(self, handle: Handle) -> None:
        """Note a handle whose future is in use. It is finished when that future is needed."""
        if in_final_callback():  # DDP's `static_graph` waits in C++ before this callback returns
            handle.finish()
            return
        self._promised.append(handle)
        if in_backward():  # DDP waits in C++, in a callback that it queues after this one
            at_end_of_backward(lambda: self._keep_promises(since=handle))

    def settle(self, future: torch.futures.Future[Any]) -> None:
        """Finish the calls that a future stands for. For a derived one, that may be any of them."""
        promised = self._promised
        while promised and not future.done():
            handle = next((h for h in promised if h.future is future), promised[0])
            promised.remove(handle)
            handle.finish()

    def _keep_promises(self, since: Handle) -> None:
        """That one and the later ones, among them those that their callbacks make."""
        promised = self._promised
        start = promised.index(since) if since in promised else len(promised)
        while len(promised) > start:
            promised.pop(start).finish()

    def close(self) -> None:
        for held in (self._promised, self._kept_by_torch, self._retired, self._newest):
            held.clear()
        del self.wait_for  # it leads back here
