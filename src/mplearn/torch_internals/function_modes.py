"""Keep a torch function mode on for the rest of a thread's life, in backward too."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._device as default_device
from torch import overrides
from torch.overrides import TorchFunctionMode

from mplearn.torch_internals.patching import patched

_PLAIN = (torch.Tensor, torch.nn.Parameter)

# The functions that make a tensor from nothing, on the default device unless told another.
factories = default_device._device_constructors


def default_device_in_force() -> torch.device | None:
    """Set by `torch.set_default_device` and `with torch.device(...)`."""
    return default_device.CURRENT_DEVICE


def default_device_state() -> tuple[dict[str, Any], str, Callable[[], None]]:
    """Where that is kept, by what name, and how a new process has it."""
    return vars(default_device), "CURRENT_DEVICE", lambda: None


def switch_on(mode: TorchFunctionMode) -> None:
    """Put `mode` beneath the program's own modes, so that leaving one of those does not pop it."""
    stack = overrides._get_current_function_mode_stack()
    if mode in stack:
        return
    # torch insists that the mode for the default device stays at the very bottom.
    above = [other for other in stack if not isinstance(other, default_device.DeviceContext)]
    for _ in above:
        overrides._pop_mode()
    for each in (mode, *above):
        overrides._push_mode(each)


def switch_all_off() -> None:
    while torch._C._len_torch_function_stack():
        overrides._pop_mode()


@contextlib.contextmanager
def in_every_backward(
    context: Callable[[], contextlib.AbstractContextManager[Any]],
) -> Iterator[None]:
    """Run autograd's engine inside `context()`.

    `backward()` is itself a torch function, so a mode is off for all that happens within it.
    """
    real_engine = vars(torch.autograd)["_engine_run_backward"]

    def engine(*args: Any, **kwargs: Any) -> Any:
        with context():
            return real_engine(*args, **kwargs)

    with patched(torch.autograd, "_engine_run_backward", engine):
        yield


def in_pack_hooks(
    context: Callable[[], contextlib.AbstractContextManager[Any]], wanted: Callable[[str], bool]
) -> contextlib.AbstractContextManager[None]:
    """Run the hooks that save tensors for backward inside `context()`, if their file is `wanted`.

    They too are called within a torch function, where a mode is off.
    """
    hooks = torch.autograd.graph.saved_tensors_hooks
    real_init = hooks.__init__

    def init(self: Any, pack_hook: Any, unpack_hook: Any) -> None:
        def pack(tensor: torch.Tensor) -> Any:
            with context():
                return pack_hook(tensor)

        code = getattr(pack_hook, "__code__", None)
        real_init(
            self, pack if code is None or wanted(code.co_filename) else pack_hook, unpack_hook
        )

    return patched(hooks, "__init__", init)


def is_operator(function: Any) -> bool:
    """Such as `torch.ops.aten.mm.default`."""
    return isinstance(function, torch._ops.OpOverload)


def storage_of(tensor: Any) -> Any:
    """A plain tensor's storage, whose Python object lives as long as its memory. Else None."""
    if type(tensor) not in _PLAIN or not torch._C._has_storage(tensor):
        return None
    return tensor.untyped_storage()
