"""Activation checkpointing: save a module's input only, and run it again in backward."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from .dropout import rewound, stream_positions


def recompute(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`module(*args, **kwargs)` under torch's `checkpoint`, with the same dropout masks both times.

    `checkpoint` rewinds torch's default generators. This also rewinds each `RandomStream` that is an
    attribute of the module or of one of its submodules.
    """
    start, has_run = stream_positions(module), False

    def run(*args: Any) -> Any:
        nonlocal has_run
        with rewound(start) if has_run else contextlib.nullcontext():
            has_run = True
            return module(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)
