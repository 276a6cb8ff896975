"""Notice code that counts on the number of handles that `batch_isend_irecv` returns."""

from __future__ import annotations

import contextlib
import dis
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from mplearn.simulator.handles import Handle
from mplearn.torch_internals.patching import patched
from mplearn.tracing.hazard_kinds import GLOO
from mplearn.tracing.hazards import Hazard

_FIX = "Wait on every handle in the list: `for handle in handles: handle.wait()`."


class _Handles(list[Handle]):
    def __init__(self, handles: list[Handle], report: Callable[[Hazard], None]) -> None:
        super().__init__(handles)
        self._calls = [handle.calls[0] for handle in handles]
        self._event, self._report = self._calls[0].event, report
        self._counted = False  # code that asks how many there are will work with any number
        self._popped = self._seen_all = False
        self._taken: set[int] = set()

    def __len__(self) -> int:
        self._counted = True
        return super().__len__()

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int):
            self._take(index)
        else:
            self._seen_all = True
        return super().__getitem__(index)

    def pop(self, index: Any = -1) -> Handle:
        self._take(index)
        self._popped = True
        return super().pop(index)

    def _take(self, index: int) -> None:
        """NCCL's one handle has the index 0 or -1, and waiting on it finishes the whole batch."""
        handle = super().__getitem__(index)
        self._taken.add(id(handle))
        if not self._counted and (index not in (0, -1) or self._popped):
            self._complain()
        if self._event.backend == "nccl":
            handle.calls = list(dict.fromkeys([*handle.calls, *self._calls]))

    def __iter__(self) -> Iterator[Handle]:
        self._seen_all = True
        caller = sys._getframe(1)
        unpacking = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "UNPACK_SEQUENCE"
        if unpacking and super().__len__() > 1:  # as in `a, b = batch_isend_irecv(...)`
            self._complain()
        return super().__iter__()

    def __del__(self) -> None:
        took_some = 0 < len(self._taken) < len(self._calls) and not self._seen_all
        if took_some and self._event.backend == "nccl":  # on gloo the rest are `never_waited`
            message = "The code leaves out handles of this batch. gloo returns one for each call."
            fails_on = "gloo, where the other calls may not finish; NCCL passes"
            self._report(Hazard.at(self._event, "batch_handles", message, fails_on, _FIX, GLOO))

    def _complain(self) -> None:
        message = (
            "The code expects a handle for each P2P call in this batch. NCCL returns one handle "
            "for the whole batch."
        )
        fails_on = "NCCL, where it raises"
        self._report(Hazard.at(self._event, "batch_handles", message, fails_on, _FIX))


@contextlib.contextmanager
def watched_batches(report: Callable[[Hazard], None]) -> Iterator[None]:
    real = distributed_c10d.batch_isend_irecv

    def batch_isend_irecv(p2p_op_list: list[dist.P2POp]) -> list[Any]:
        handles: list[Any] = real(p2p_op_list)
        ours = handles and isinstance(handles[0], Handle) and not handles[0].calls[0].event.by_torch
        return _Handles(handles, report) if ours else handles

    with (
        patched(dist, "batch_isend_irecv", batch_isend_irecv),
        patched(distributed_c10d, "batch_isend_irecv", batch_isend_irecv),
    ):
        yield
