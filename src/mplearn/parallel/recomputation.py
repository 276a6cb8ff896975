"""Save a module's input only, and run it again in backward to get the rest."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from .dropout import RandomStream


def recompute(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`module(*args, **kwargs)` under torch's `checkpoint`, with the same dropout masks both times.

    `checkpoint` rewinds torch's default generators. This also rewinds each `RandomStream` that is an
    attribute of the module or of one of its parts.
    """
    attributes = (value for part in module.modules() for value in vars(part).values())
    start = {stream: stream.position for stream in attributes if isinstance(stream, RandomStream)}
    has_run = False

    def run(*args: Any) -> Any:
        nonlocal has_run
        with _rewound(start) if has_run else contextlib.nullcontext():
            has_run = True
            return module(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)


@contextlib.contextmanager
def _rewound(positions: dict[RandomStream, int]) -> Iterator[None]:
    before = {stream: (stream.position, stream.is_rewound) for stream in positions}
    for stream, position in positions.items():
        stream.position, stream.is_rewound = position, True
    try:
        yield
    finally:  # later forward passes must go on from where the stream had got to
        for stream, state in before.items():
            stream.position, stream.is_rewound = state
