"""Look at each torch function that a rank calls, for as long as there is a reason to."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mplearn.simulator.buffers import Buffers
from mplearn.simulator.call_streams import CallOnStream, CallStreams
from mplearn.simulator.devices import Devices
from mplearn.simulator.labels import label_of
from mplearn.simulator.operations import TorchCall
from mplearn.simulator.options import RunOptions
from mplearn.torch_internals.function_modes import is_operator, switch_on
from mplearn.torch_internals.operators import Request
from mplearn.tracing.events import Event
from mplearn.tracing.locations import owner_of

# A third of all calls only ask about a tensor's form, which can be neither stale nor misplaced.
_PROPERTIES = (
    "shape",
    "dtype",
    "ndim",
    "nbytes",
    "requires_grad",
    "grad_fn",
    "is_meta",
    "is_sparse",
    "is_leaf",
)
_METHODS = "size", "dim", "numel", "stride", "is_floating_point", "is_complex", "is_contiguous"
_HARMLESS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
    torch._C._set_grad_enabled,
    torch.ops.profiler._record_function_enter_new,
}
_GRAD = Tensor.grad.__get__  # type: ignore[union-attr, attr-defined, unused-ignore]


class _ThreadState(threading.local):
    is_inside = False  # within a torch function, where torch has taken the observer off


class RankObserver(TorchFunctionMode):
    """It slows every operation, so it is switched on only once a rank needs it."""

    def __init__(self, devices: Devices | None, buffers: Buffers) -> None:
        super().__init__()
        self.devices, self.buffers = devices, buffers
        self._calls = devices and CallStreams(devices.kernels)
        self._thread = _ThreadState()

    def start_if_needed(self) -> None:
        if (self.devices or self.buffers.need_watching) and not self._thread.is_inside:
            switch_on(self)

    def started(self, event: Event, request: Request) -> CallOnStream | None:
        self.buffers.started(event, request.inputs, request.outputs)
        return self._calls.started(event, request) if self._calls else None

    def waited(self, event: Event, outputs: list[Tensor]) -> None:
        """The call's results have just been written to `outputs`."""
        self.buffers.delivered(event, outputs)

    def abandoned(self, event: Event) -> None:
        """Nothing can wait for the call any more."""
        self.buffers.delivered(event, [])

    def finished(self, event: Event, call: CallOnStream | None, on_host: bool) -> None:
        """After each wait on the call's handle, the first included."""
        if self._calls:
            self._calls.finished(event, call, on_host)

    @contextlib.contextmanager
    def watching_kernels(self, options: RunOptions) -> Iterator[None]:
        """Around the rank's whole program."""
        kernels = self.devices and self.devices.kernels
        if kernels:
            kernels.follows_host = options.measure  # for the timeline
            if options.counts_memory or options.finds_races or options.measure:
                kernels.knows_all_memory = True
                kernels.start(for_races=options.finds_races)
        with contextlib.closing(kernels) if kernels else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def during_backward(self) -> Iterator[None]:
        """Hooks and autograd functions are the program's code too."""
        was_inside, self._thread.is_inside = self._thread.is_inside, False
        try:
            with self if was_inside else contextlib.nullcontext():
                yield
        finally:
            self._thread.is_inside = was_inside
        self.start_if_needed()  # the engine undoes a start that was made within it

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _HARMLESS and types in ((), (Tensor,)):  # a subclass may run code of its own
            return func(*args, **kwargs)
        if func == _GRAD and ((grad := func(*args)) is None or label_of(grad)):
            return grad  # optimizers ask often, and it needs a label only once
        was_inside, self._thread.is_inside = self._thread.is_inside, True
        try:
            if not (self.devices or self.buffers.are_among(args, kwargs)) or _is_repeated(func):
                return func(*args, **kwargs)
            op, devices = TorchCall(func, args, kwargs, sys._getframe(1)), self.devices
            if getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
                return op.call()  # the network checks these
            call = (lambda: devices.run(op)) if devices else op.call
            if devices and (devices.kernels.follows_host or devices.kernels.is_watching):
                call = functools.partial(devices.kernels.run, op, call)
            return self.buffers.run(op, call) if self.buffers.need_watching else call()
        finally:
            self._thread.is_inside = was_inside


def _is_repeated(func: Any) -> bool:
    """A dispatch mode, such as the meter, makes each call once more, in the form of an operator."""
    return is_operator(func) and owner_of(sys._getframe(3).f_code.co_filename) != "user"
