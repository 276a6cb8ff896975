"""See each kernel that a thread runs, with the tensors that it reads and writes."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from mplearn.torch_internals.observing import hide_from_the_compiler, tensors_in

_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_NOT_KERNELS = "c10d", "prim", "profiler"
_FORM_PREFIXES = "new_", "sym_", "_new_"
_READS_ONLY_FORM = {"is_same_size", "is_set_to", "_has_same_storage_numel", "is_pinned"}
_ALIASES = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "record_stream"}
_WRITES_NOTHING = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_", "set_", "record_stream"),
}
# Which elements of their first argument these touch depends on the values of an index.
_INDEXED = {
    *("index", "index_select", "gather", "take", "embedding", "_embedding_bag", "masked_select"),
    *("index_put_", "_index_put_impl_", "index_copy_", "index_add_", "index_fill_", "put_"),
    *("index_reduce_", "scatter_", "scatter_add_", "scatter_reduce_", "masked_scatter_"),
}
_MASKED = {"index", "index_put", "index_put_", "_index_put_impl_"}
_CHECKS_ON_HOST = {"_linalg_check_errors", "multinomial", "is_nonzero", "item", "masked_scatter_"}
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Operator(NamedTuple):
    name: str
    written: tuple[tuple[int, str], ...]  # the place and name of each argument that it changes
    reads: bool  # False if it needs only the shapes of its arguments
    writes: bool  # False if it only allocates, or changes how memory is seen
    may_allocate: bool  # False for a view, and for most operators that work in place
    is_indexed: bool
    needs_values: bool  # on a GPU, the host must wait for the result
    computes: bool  # False if it only changes how memory is seen, or asks about that

    def changed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        return [
            tensor
            for place, name in self.written
            for tensor in tensors_in(args[place] if place < len(args) else kwargs.get(name))
        ]

    def made(self, given: list[Tensor], out: Any) -> list[Tensor]:
        """The results that have memory of their own."""
        if not self.may_allocate:
            return []
        if self.name == "lift_fresh":  # it hands over a tensor that was made from Python's data
            return [out]
        known = {id(own_storage(tensor)) for tensor in given}
        return [tensor for tensor in tensors_in(out) if id(own_storage(tensor)) not in known]

    def blocks_host(self, args: tuple[Any, ...]) -> bool:
        if self.name in _MASKED:
            return any(index.dtype == torch.bool for index in tensors_in(args[1]))
        return self.needs_values


class KernelMode(TorchDispatchMode):
    """A dispatch mode that can start at any time, beneath whichever modes are on by then."""

    supports_higher_order_operators = True

    def ran(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
        raise NotImplementedError

    def compute(self, kernel: Any, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        return kernel(*args, **kwargs)

    def taken_apart(self, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator that is made of others, and see those too."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return kernel.redispatch(_ON_CPU, *args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def switch_on(self) -> None:
        _set_modes([self, *(mode for mode in _pop_modes() if mode is not self)])

    def switch_off(self) -> None:
        _set_modes([mode for mode in _pop_modes() if mode is not self])

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_rehearsal = torch._C._get_dispatch_mode(_FAKE_MODE) is not None
        if is_rehearsal or (op := _describe(func)) is None:
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # DTensor goes first, and its local operators come back here
        with torch._C.DisableTorchFunction():
            out = self.compute(func, op, args, kwargs) if op.computes else func(*args, **kwargs)
            self.ran(op, args, kwargs, out)
        return out


hide_from_the_compiler(KernelMode.__torch_dispatch__)


def own_storage(tensor: Tensor) -> Any:
    """None for a tensor that only wraps others, and for one that is meta, sparse or nested."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not tensor.is_nested
    has_memory = is_plain and torch._C._has_storage(tensor) and not tensor.is_meta
    return tensor.untyped_storage() if has_memory else None


def _pop_modes() -> list[Any]:
    """Outermost first."""
    count = torch._C._len_torch_dispatch_stack()
    return [torch._C._pop_torch_dispatch_stack(None) for _ in range(count)][::-1]


def _set_modes(modes: list[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)


@functools.cache
def _describe(func: Any) -> Operator | None:
    """None for what runs no kernel of its own: a collective, a question, a profiler's mark."""
    if not isinstance(func, torch._ops.OpOverload) or func.namespace in _NOT_KERNELS:
        return None
    name = func._schema.name.partition("::")[2]
    written = tuple(
        (place, argument.name)
        for place, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )
    # The collective within a functional one is seen by itself. Only the new tensor is news.
    writes = not (
        name in _WRITES_NOTHING or torch.Tag.inplace_view in func.tags or "c10d" in func.namespace
    )
    needs_form = (
        name in _READS_ONLY_FORM or name.endswith("_like") or name.startswith(_FORM_PREFIXES)
    )
    needs_values = name in _CHECKS_ON_HOST or not _NEEDS_VALUES.isdisjoint(func.tags)
    is_in_place = bool(written) and name.endswith("_") and name not in _WRITES_NOTHING
    is_view = func.is_view and not func.has_kernel_for_dispatch_key(
        _COMPOSITE
    )  # `reshape` may copy
    may_allocate = name == "lift_fresh" or not (is_in_place or is_view)
    reads = writes and not needs_form
    only_looks = is_view or name in _READS_ONLY_FORM or name.startswith("sym_") or name in _ALIASES
    computes = name.startswith("resize_") or not (only_looks or torch.Tag.inplace_view in func.tags)
    is_indexed = name in _INDEXED
    return Operator(name, written, reads, writes, may_allocate, is_indexed, needs_values, computes)
