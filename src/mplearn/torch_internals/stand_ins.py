"""Keep a function out of the graphs of `torch.compile` and `torch.export`, with no graph break."""

from collections.abc import Callable
from typing import Any

from mplearn.torch_internals.observing import hide_from_the_compiler


def compile_as(function: Any, stand_in: Callable[..., Any]) -> None:
    """Where compiled code calls `function`, the compiler traces `stand_in`."""
    function._torchdynamo_inline = stand_in
    hide_from_the_compiler(function)
