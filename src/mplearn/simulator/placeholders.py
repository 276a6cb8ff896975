"""What a program gets when it reads a tensor that has no values.

NaN would be the plainest sign, but scripts stop when their loss is NaN. So a placeholder computes
as a harmless number, and prints as a question mark.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mplearn.simulator.operations import TorchCall
from mplearn.simulator.values import NeedsValues

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"


class _Placeholder:
    def __repr__(self) -> str:
        return "?"

    def __format__(self, spec: str) -> str:
        return "?"


class FloatPlaceholder(_Placeholder, float):
    pass


class IntPlaceholder(_Placeholder, int):
    pass


def placeholder(value: Any) -> Any:
    if type(value) is list:
        return [*map(placeholder, value)]
    kinds: dict[type, type] = {float: FloatPlaceholder, int: IntPlaceholder}
    return kinds[type(value)](value) if type(value) in kinds else value


def _spreading(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: placeholder(method(*args))


for _kind, _base in ((FloatPlaceholder, float), (IntPlaceholder, int)):
    for _name in (*_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC), "neg", "abs", "round"):
        setattr(_kind, f"__{_name}__", _spreading(getattr(_base, f"__{_name}__")))


def read(op: TorchCall, call: Callable[[], Any]) -> Any:
    """Carry out `item`, `print` or their like on a tensor that has no values."""
    tensor = op.tensors[0]
    if op.name == "__format__" and not tensor.dim():
        return "?"
    if op.name in ("__repr__", "__format__"):
        return f"tensor(?, size={tuple(tensor.shape)})"
    is_whole = not tensor.is_floating_point()
    if op.name == "__index__" or (op.name == "tolist" and is_whole and tensor.numel() > 1):
        raise NeedsValues("Sizes and indices that are read from a tensor need its values")
    return placeholder(call()) if op.name in ("item", "tolist") else call()
