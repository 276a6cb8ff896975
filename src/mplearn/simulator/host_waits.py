"""The torch functions at which the host waits for the current stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from mplearn.simulator.operations import TorchCall

# These bring a tensor's values into Python.
LOOKS = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__repr__"),
    *("__format__", "__bool__", "__int__", "__float__", "__index__", "__contains__"),
}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_INDEXING = {"__getitem__", "__setitem__"}
_COPIES = {"to", "cuda", "cpu", "type", "type_as", "copy_", "index_put_", *_FROM_DATA, *_INDEXING}


def looks(op: TorchCall) -> bool:
    return op.name in LOOKS or (op.name == "untyped_storage" and op.by_serializer)


def gpus_waited_for(
    op: TorchCall, args: Any, kwargs: dict[str, Any], places_of: Callable[[Tensor], set[int | None]]
) -> list[int]:
    """It waits if it looks at values, or copies between the host and a GPU without `non_blocking`.

    `args` and `kwargs` are as the program gave them. In doubt it waits, since that raises no alarm.
    """
    blocks = not (kwargs.get("non_blocking") or any(arg is True for arg in args))
    if not (looks(op) or (op.name in _COPIES and blocks)):
        return []
    # What torch made for itself and is on no known GPU, such as Adam's step count, is on the host.
    ends = [each if op.by_user or len(each) == 1 else {None} for each in map(places_of, op.tensors)]
    if op.is_placed and op.label:
        ends.append({op.label.gpu})
    if looks(op) or _has_python_data(op, args):
        ends.append({None})
    places = set().union(*ends) if len(ends) > 1 else set()
    return [gpu for gpu in places if gpu is not None] if None in places else []


def _has_python_data(op: TorchCall, args: Any) -> bool:
    if op.name in _INDEXING:
        indices = args[1] if isinstance(args[1], tuple) else [args[1]]
        return any(isinstance(index, list) for index in indices)
    return op.name in _FROM_DATA and len(op.tensors) <= (op.name == "new_tensor")
