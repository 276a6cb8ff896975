"""Run a rank without the values of its large tensors, so that a model of any size can be measured.

A kernel is skipped if it would write a large tensor, or if it reads a tensor that has no values.
Its results are hollow. So small things stay real, such as a sampler's indices and a step count.
"""

from __future__ import annotations

import contextlib
import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from mplearn.torch_internals import hollow
from mplearn.torch_internals.hollow import Results, TensorForm, is_hollow, make_hollow
from mplearn.torch_internals.kernels import Operator
from mplearn.torch_internals.observing import storages_of, tensors_in

# In elements. Tokens, masks and pickled objects steer a program, so they stay real for longer.
_LARGE_FLOATS, _LARGE_OTHERS = 2**14, 2**22
_TINY = 2**10  # these kernels run on placeholders, so that `isfinite(loss)` is True
_MOSTLY_FALSE = {"any", "isnan", "isinf"}
_COMPARES = {"equal", "allclose"}


class NeedsValues(RuntimeError):
    def __init__(self, why: str) -> None:
        super().__init__(f"{why}, and this tensor has none.")


class Values:
    """One rank's. It keeps them until its tensors would take more than `budget` bytes."""

    def __init__(
        self, budget: float, on_drop: Callable[[], None], read: Callable[..., Any]
    ) -> None:
        self.are_dropped = False
        self._budget, self._on_drop = budget, on_drop
        self.read = read  # carries out a call that would bring missing values into Python
        self._real: weakref.WeakValueDictionary[int, UntypedStorage] = weakref.WeakValueDictionary()
        self._most_bytes = 0  # no less than those in `_real`
        self._process = os.getpid()

    def drop(self) -> None:
        if not self.are_dropped:
            self.are_dropped = True
            self._on_drop()

    def run(self, kernel: Any, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.are_dropped and (self._budget == math.inf or not op.may_allocate):
            return kernel(*args, **kwargs)
        given = tensors_in([*args, *kwargs.values()] if kwargs else args)
        if os.getpid() != self._process or _is_left_alone(op, given, kwargs):  # a loader's worker
            return kernel(*args, **kwargs)
        if not self.are_dropped:
            if self._has_room(_new_bytes(kernel, op, args, kwargs, given)):
                return self._kept(op, given, kernel(*args, **kwargs))
            self.drop()
        return _without_values(kernel, op, args, kwargs, given)

    def resize(self, storage: UntypedStorage, nbytes: int) -> None:
        if hasattr(storage, "mplearn_is_hollow"):
            hollow.resize(storage, nbytes)
        else:
            torch._C.StorageBase.resize_(storage, nbytes)  # type: ignore[attr-defined]
            self._most_bytes += nbytes

    def to_send(self, inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor] | None:
        """Meta tensors in place of a call's inputs, if the call is to carry no values."""
        if self.are_dropped and any(map(is_hollow, [*inputs, *outputs])):
            return [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in inputs]
        return None

    def skips(self, result: Tensor, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        """Whether a call's result is not to be written. Its outputs are then made hollow."""
        if any(tensor.is_meta for tensor in outputs):
            return False
        if not result.is_meta and not any(is_hollow(x) and _is_large(x) for x in outputs):
            return False
        self.drop()
        for tensor in outputs:  # a flag that is reduced in place keeps this rank's value
            if tensor.numel() <= _TINY and not any(tensor is each for each in inputs):
                tensor.data.fill_(1)
            make_hollow(tensor)
        return True

    def _has_room(self, nbytes: int) -> bool:
        if self._most_bytes + nbytes > self._budget:
            self._most_bytes = sum(storage.nbytes() for storage in self._real.values())
        return self._most_bytes + nbytes <= self._budget

    def _kept(self, op: Operator, given: list[Tensor], out: Any) -> Any:
        for tensor in op.made(given, out):
            for storage in storages_of(tensor) if tensor.numel() > _TINY else ():
                self._real[id(storage)] = storage
                self._most_bytes += storage.nbytes()
        return out


def _is_left_alone(op: Operator, given: list[Tensor], kwargs: dict[str, Any]) -> bool:
    """Work on `meta` has no values anyway, and a sparse tensor has no form."""
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in given):
        return True
    device = kwargs.get("device")
    if (op.reads or device is None) and any(tensor.is_meta for tensor in given):
        return True
    return device is not None and device.type == "meta"


def _new_bytes(kernel: Any, op: Operator, args: Any, kwargs: Any, given: list[Tensor]) -> int:
    if given and op.reads and all(tensor.numel() <= _LARGE_FLOATS for tensor in given):
        return 0  # nearly every kernel of a small program, which must stay fast
    try:
        return sum(form.nbytes for form in hollow.results_of(kernel, args, kwargs).new)
    except Exception:  # the real kernel will raise it too, or it needs values
        return 0


def _without_values(kernel: Any, op: Operator, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
    reads_hollow = (op.reads or bool(op.written)) and any(map(is_hollow, given))
    if reads_hollow and op.name in _COMPARES:
        return True
    if op.name == "_local_scalar_dense":  # `item`, which gives the placeholder
        return kernel(*args, **kwargs)
    changed = op.changed(args, kwargs) if op.written else []
    if op.may_allocate:
        try:
            results = hollow.results_of(kernel, args, kwargs)
        except Exception as error:
            if not reads_hollow:
                return kernel(*args, **kwargs)
            return _with_real_mask(kernel, op, args, kwargs, error)
        if not (results.new or changed):  # it turns out to be a view
            return kernel(*args, **kwargs)
    else:  # in place. `_foreach_add_` and its like return nothing
        returns = kernel._schema.returns
        results = Results(args[0] if len(returns) == 1 else tuple(changed) or None, [])
        results = results if returns else Results(None, [])
    written: list[TensorForm | Tensor] = [*results.new, *changed]
    if type(results.out) is TensorForm:  # which may be resized
        written.append(results.out)
    if not reads_hollow and not any(map(_is_large, written)):
        return kernel(*args, **kwargs)
    for tensor in changed:
        make_hollow(tensor)
    if _are_tiny(written) and _are_tiny(given):
        with contextlib.suppress(RuntimeError, IndexError):  # a placeholder may be a bad index
            for tensor in tensors_in(out := kernel(*args, **kwargs)):
                make_hollow(tensor)
            return out
    return results.hollow(given, placeholder=int(op.name not in _MOSTLY_FALSE))


def _with_real_mask(kernel: Any, op: Operator, args: Any, kwargs: Any, error: Exception) -> Any:
    """The meta kernel has raised. `x[mask]` still has a shape if the mask has values."""
    indices = tensors_in(args[1]) if op.name == "index" else []
    masks = [index for index in indices if index.dtype == torch.bool]
    if masks and not any(map(is_hollow, masks)):
        places = [
            place
            for index in args[1]
            for place in (index.nonzero().unbind(1) if id(index) in map(id, masks) else [index])
        ]
        return _without_values(kernel, op, (args[0], places), kwargs, [])
    if masks or (op.needs_values and not indices):
        raise NeedsValues(f"The shape of the result of `{op.name}` depends on values") from None
    if isinstance(error, NotImplementedError):
        raise NeedsValues(f"`{op.name}` has no meta kernel, so it needs values") from None
    raise error


def _is_large(tensor: TensorForm | Tensor) -> bool:
    return math.prod(tensor.shape) > (
        _LARGE_FLOATS if tensor.dtype.is_floating_point else _LARGE_OTHERS
    )


def _are_tiny(tensors: Sequence[TensorForm | Tensor]) -> bool:
    return all(math.prod(tensor.shape) <= _TINY for tensor in tensors)
