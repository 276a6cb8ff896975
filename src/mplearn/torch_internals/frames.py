"""Look at a function that is running, and at its tensors, without changing what it does."""

import inspect
import sys
from types import FrameType
from typing import Any

import torch

# `unobserved` in two cheaper parts. A mode would count such a look as the program's own.
function_modes_off, no_dispatch = torch._C.DisableTorchFunction, torch._C._DisableTorchDispatch


def variables(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    copy = dict(snapshot)
    # Before Python 3.13 the frame keeps this snapshot, which would keep deleted tensors alive.
    if (
        type(snapshot) is dict
        and frame.f_code.co_flags & inspect.CO_OPTIMIZED
        and not sys.gettrace()
    ):
        snapshot.clear()
    return copy
