"""Find the narrower floats that code computes in, or run it with its casts to them taken out."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mplearn.torch_internals.observing import tensors_in
from mplearn.torch_internals.patching import patched

_NARROW = (torch.float32, torch.bfloat16, torch.float16)


class _Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import the compiler, which takes seconds


class _Narrow(_Mode):
    def __init__(self, found: set[torch.dtype]) -> None:
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.found.update(x.dtype for x in tensors_in(result) if x.dtype in _NARROW)
        return result


class _Float64(_Mode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.lift_fresh.default and args[0].dtype in _NARROW:
            return args[0].double()  # the result of torch.tensor(..., dtype=...)
        # A tensor that is narrow already was given to the code like that, and stays so.
        if kwargs.get("dtype") in _NARROW and all(x.dtype not in _NARROW for x in tensors_in(args)):
            kwargs = kwargs | {"dtype": torch.float64}
        return func(*args, **kwargs)


def float64_only() -> contextlib.AbstractContextManager[None]:
    """In this thread, `x.float()`, `dtype=torch.bfloat16` and the like give float64."""
    return _in_this_thread(_Float64())


def noting_narrow_floats(found: set[torch.dtype]) -> contextlib.AbstractContextManager[None]:
    """Add to `found` each narrower float that an operator of this thread returns."""
    return _in_this_thread(_Narrow(found))


_autocasts: dict[int, set[torch.dtype]] = {}  # by thread
_autocast_patch = contextlib.ExitStack()  # in place while any thread listens


@contextlib.contextmanager
def noting_autocast(found: set[torch.dtype]) -> Iterator[None]:
    """Add the dtype of each autocast in this thread. It leaves float64 alone, so no tensor shows it."""
    real_enter = torch.autocast.__enter__

    def enter(self: Any) -> Any:
        if self._enabled:
            _autocasts.get(threading.get_ident(), set()).add(self.fast_dtype)
        return real_enter(self)

    if not _autocasts:
        _autocast_patch.enter_context(patched(torch.autocast, "__enter__", enter))
    _autocasts[threading.get_ident()] = found
    try:
        yield
    finally:
        del _autocasts[threading.get_ident()]
        if not _autocasts:
            _autocast_patch.close()


@contextlib.contextmanager
def _in_this_thread(mode: _Mode) -> Iterator[None]:
    # The mode's own `with` would also set flags that belong to the whole process.
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        if torch._C._len_torch_dispatch_stack():  # a rank may be stopped with the mode off
            torch._C._pop_torch_dispatch_stack(None)
