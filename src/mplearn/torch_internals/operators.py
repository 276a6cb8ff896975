"""Catch communication where all of it passes: at the `c10d` operators in torch's dispatcher.

Python's `torch.distributed` functions, DDP's C++ and DTensor's functional collectives all end in
these operators, on every backend, and their names outlive renames of the functions above them.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Every call reaches this key, whatever its tensors' device, just before the backend's kernel.
_KEY = torch._C.DispatchKey.BackendSelect
_AFTER_KEY = torch._C._dispatch_keyset_full_after(_KEY)
_REDUCTIONS = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_OPTIONS = [
    getattr(torch._C._distributed_c10d, f"{name}Options")
    for name in ("Allreduce", "AllreduceCoalesced", "Reduce", "ReduceScatter")
]


@dataclass
class Request:
    """One communication call as a backend receives it. `root` and `peer` are group ranks."""

    kind: str
    group: dist.ProcessGroup
    inputs: list[Tensor]
    outputs: list[Tensor]
    packed: bool  # one tensor holds every rank's shard, in place of a list of shards
    op: str | None
    root: int | None
    peer: int | None
    tag: int
    asynchronous: bool
    input_splits: list[int]
    output_splits: list[int]
    continues: bool = False  # a later tensor of one coalesced call
    coalesced: bool = False
    factor: float | Tensor | None = None  # PREMUL_SUM's


@dataclass(frozen=True)
class _Form:
    """Which of an operator's arguments it reads, and which it writes."""

    kind: str
    reads: str | None
    writes: str | None
    packed: bool = False
    coalesced: bool = False  # several calls of this kind in one


_FORMS = {
    "allreduce_": _Form("all_reduce", "tensors", "tensors"),
    "allreduce_coalesced_": _Form("all_reduce", "tensors", "tensors", coalesced=True),
    "reduce_": _Form("reduce", "tensors", "tensors"),
    "broadcast_": _Form("broadcast", "tensors", "tensors"),
    "allgather_": _Form("all_gather", "input_tensors", "output_tensors"),
    "_allgather_base_": _Form("all_gather", "input_tensor", "output_tensor", packed=True),
    "allgather_coalesced_": _Form("all_gather", "input_list", "output_lists", coalesced=True),
    "allgather_into_tensor_coalesced_": _Form("all_gather", "inputs", "outputs", True, True),
    "reduce_scatter_": _Form("reduce_scatter", "input_tensors", "output_tensors"),
    "_reduce_scatter_base_": _Form("reduce_scatter", "input_tensor", "output_tensor", packed=True),
    "reduce_scatter_tensor_coalesced_": _Form("reduce_scatter", "inputs", "outputs", True, True),
    "gather_": _Form("gather", "input_tensors", "output_tensors"),
    "scatter_": _Form("scatter", "input_tensors", "output_tensors"),
    "alltoall_": _Form("all_to_all", "input_tensors", "output_tensors"),
    "alltoall_base_": _Form("all_to_all", "input", "output", packed=True),
    "barrier": _Form("barrier", None, None),
    "monitored_barrier_": _Form("barrier", None, None),
    "send": _Form("send", "tensors", None),
    "recv_": _Form("recv", None, "tensors"),
    "recv_any_source_": _Form("recv", None, "tensors"),
}

# Returns the handle of a call that it carries out itself, or None to leave it to the backend.
Handler = Callable[[list[Request]], "dist.Work | None"]


@contextlib.contextmanager
def intercept(handler: Handler) -> Iterator[None]:
    """Show `handler` every communication call that this process makes."""
    # What `torch.library.Library` wraps. Its bookkeeping would take a tenth of a tiny run.
    library: Any = torch._C._dispatch_library("IMPL", "c10d", "", __file__, 0)
    try:
        for name in _FORMS:
            library.impl(name, _KEY, _kernel(name, handler), True)
        yield
    finally:
        library.reset()


def _kernel(name: str, handler: Handler) -> Callable[..., Any]:
    operator, parameters, result_count = _signature(name)

    def kernel(keys: torch._C.DispatchKeySet, *args: Any) -> Any:
        work = handler(_decode(_FORMS[name], dict(zip(parameters, args))))
        if work is None:
            return operator.redispatch(keys & _AFTER_KEY, *args)
        if result_count == 0:  # monitored_barrier has no handle
            work.wait()
            return None
        return work.boxed() if result_count == 1 else (args[0], work.boxed())

    return kernel


@functools.cache
def _signature(name: str) -> tuple[Any, list[str], int]:
    operator = getattr(torch.ops.c10d, name).default
    schema = operator._schema
    return operator, [argument.name for argument in schema.arguments], len(schema.returns)


def _decode(form: _Form, arguments: dict[Any, Any]) -> list[Request]:
    inputs, outputs = arguments.get(form.reads, []), arguments.get(form.writes, [])
    if form.coalesced and isinstance(outputs[0], list):
        outputs = [list(by_rank) for by_rank in zip(*outputs)]
    calls = zip(inputs, outputs) if form.coalesced else [(inputs, outputs)]
    op = _REDUCTIONS[arguments["reduce_op"].op()] if "reduce_op" in arguments else None
    return [
        Request(
            kind=form.kind,
            group=dist.ProcessGroup.unbox(arguments["process_group"]),
            inputs=_flatten(reads),
            outputs=_flatten(writes),
            packed=form.packed,
            op=op,
            root=arguments.get("root_rank"),
            peer=arguments.get("dst", arguments.get("src")),
            tag=arguments.get("tag", 0),
            # The dispatcher leaves out an argument that has its default value.
            asynchronous=arguments.get("async_op", "wait_all_ranks" not in arguments),
            input_splits=arguments.get("input_split_sizes", []),
            output_splits=arguments.get("output_split_sizes", []),
            continues=index > 0,
            coalesced=form.coalesced,
            factor=_premul_factor() if op == "premul_sum" else None,
        )
        for index, (reads, writes) in enumerate(calls)
    ]


def _premul_factor() -> float | Tensor | None:
    """The dispatcher's form of a `ReduceOp` hides it, so read it from the caller's options."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        for value in frame.f_locals.values():
            op = value.reduceOp if type(value) in _OPTIONS else None
            if op is not None and op.op == dist.ReduceOp.PREMUL_SUM:
                return op.__getstate__()[1]
    return None


def _flatten(tensors: Any) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        return [tensors]
    return tensors[0] if tensors and isinstance(tensors[0], list) else tensors


class unobserved:
    """Hide the simulator's own copying from autograd and from any mode that the rank has on."""

    # Written out, since it is entered twice for each call and `contextlib` would show in the time.
    def __enter__(self) -> None:
        self._had_grad = torch.is_grad_enabled()
        self._guards = torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction()
        for guard in self._guards:
            guard.__enter__()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *exception: Any) -> None:
        torch._C._set_grad_enabled(self._had_grad)
        for guard in reversed(self._guards):
            guard.__exit__(*exception)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_final_callback() -> bool:
    return in_backward() and torch._C._current_autograd_node() is None


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


_VIEW_NODES = tuple("View Alias TBackward Transpose Permute Reshape Squeeze Unsqueeze".split())  # noqa: SIM905


def after_this_node(look: Callable[[list[Tensor]], None]) -> None:
    """Within backward: show `look` the gradients that this node hands on to torch's own kernels."""
    if (node := torch._C._current_autograd_node()) is None:
        return

    def hook(gradients: Any, _: Any) -> None:
        handle.remove()
        pairs = zip(gradients, (following for following, _ in node.next_functions))
        with unobserved():
            look(
                [
                    gradient
                    for gradient, following in pairs
                    if gradient is not None and _reads(following)
                ]
            )

    handle = node.register_hook(hook)


def _reads(node: Any) -> bool:
    is_python = isinstance(node, torch.autograd.function.BackwardCFunction)  # which may wait first
    return node is not None and not is_python and not node.name().startswith(_VIEW_NODES)


def write_count(tensor: Tensor) -> int:
    """A number that grows whenever the tensor, or any view of its memory, is changed in place."""
    return 0 if tensor.is_inference() else tensor._version
