"""What gloo and NCCL each demand of a single call.

A call that both refuse, or get wrong, is an error. One that only one of them refuses is a hazard.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from mplearn.errors import MismatchError
from mplearn.torch_internals.operators import Request
from mplearn.tracing.events import Event
from mplearn.tracing.hazard_kinds import NCCL
from mplearn.tracing.hazards import Hazard
from mplearn.wording import count

_NCCL_RAISES = "NCCL, which raises; gloo passes"
_GLOO_RAISES = "gloo, which raises; NCCL passes"
_IN_PLACE = ("all_reduce", "reduce", "broadcast")


def check_call(request: Request, event: Event) -> list[Hazard]:
    """Raise `MismatchError` if no backend can carry out this call. Return its hazards."""
    tensors = request.inputs + request.outputs
    if any(tensor.layout != torch.strided for tensor in tensors):
        raise NotImplementedError('The simulator has no sparse tensors. Use backend="gloo".')
    if request.op == "premul_sum" and request.factor is None:
        raise NotImplementedError(
            "The simulator cannot find this PREMUL_SUM's factor. Pass it as `op=` to a function of "
            "torch.distributed, not to a method of the group."
        )
    _check_sizes(request, event)
    return [
        *_strides(request, event),
        *_dtypes(event),
        *_shapes(request, event),
        *_to_itself(event),
    ]


def _refuse(event: Event, message: str, fix: str) -> MismatchError:
    text = str(Hazard.at(event, "error", message, "gloo and NCCL", fix))
    return MismatchError(text, (event.rank,), "invalid_buffer")


def _check_sizes(request: Request, event: Event) -> None:
    members, kind = len(event.group), event.kind
    if len({tensor.dtype for tensor in request.inputs + request.outputs}) > 1:
        dtypes = f"{request.inputs[0].dtype} in and {request.outputs[0].dtype} out"
        raise _refuse(event, f"This {event.call} has {dtypes}.", "Give both the same dtype.")
    if len(request.outputs) > 1 and _has_repeats(request.outputs):
        message = f"The buffers in this {event.call}'s list are one and the same tensor."
        raise _refuse(
            event, message, "`[buffer] * n` repeats one tensor. Make a new one for each rank."
        )
    if not request.packed:
        for pieces in _lists_by_rank(request):
            if pieces and len(pieces) != members:
                message = (
                    f"This {event.call} got a list of {len(pieces)} for {count(members, 'rank')}."
                )
                raise _refuse(event, message, "Pass one tensor for each member of the group.")
    elif kind == "all_to_all":
        _check_splits(event, request.inputs[0], request.input_splits)
        _check_splits(event, request.outputs[0], request.output_splits)
    else:
        piece, whole = _piece_and_whole(request)
        if whole.numel() != members * piece.numel():
            raise _refuse(
                event,
                f"In this {event.call}, {list(whole.shape)} is not {count(members, 'shard')} of "
                f"{list(piece.shape)}.",
                "The whole tensor is one equal shard from each rank, concatenated along dimension "
                "0.",
            )


def _has_repeats(buffers: list[Tensor]) -> bool:
    starts = [buffer.data_ptr() for buffer in buffers if buffer.numel() and not buffer.is_meta]
    return len(set(starts)) < len(starts)


def _check_splits(event: Event, tensor: Tensor, splits: list[int]) -> None:
    members, rows = len(event.group), tensor.shape[0] if tensor.dim() else 1
    if (len(splits), sum(splits)) != (members, rows) if splits else rows % members:
        pieces = f"the sizes {splits}" if splits else "equal shards"
        raise _refuse(
            event,
            f"This {event.call} cannot split {count(rows, 'row')} into {pieces} for "
            f"{count(members, 'rank')}.",
            "Pass split sizes: one for each rank, which add up to the tensor's first dimension.",
        )


def _lists_by_rank(request: Request) -> list[list[Tensor]]:
    return {
        "all_gather": [request.outputs],
        "gather": [request.outputs],
        "reduce_scatter": [request.inputs],
        "scatter": [request.inputs],
        "all_to_all": [request.inputs, request.outputs],
    }.get(request.kind, [])


def _piece_and_whole(request: Request) -> tuple[Tensor, Tensor]:
    given, filled = request.inputs[0], request.outputs[0]
    return (given, filled) if request.kind == "all_gather" else (filled, given)


def _strides(request: Request, event: Event) -> Iterator[Hazard]:
    buffers = request.inputs + request.outputs
    # Both backends copy the shards in these lists, so only the lone tensor is used as it lies.
    if not request.packed and event.kind == "all_gather":
        buffers = request.inputs
    elif not request.packed and event.kind == "reduce_scatter":
        buffers = request.outputs
    for buffer in buffers:
        if _is_contiguous(buffer):
            continue
        message = (
            f"This {event.call} got a buffer that is not contiguous: shape {list(buffer.shape)}, "
            f"strides {list(buffer.stride())}. A column slice or a transpose is like that, and "
            "backends move one contiguous block of memory."
        )
        fix = (
            "Pass a contiguous copy, `x.clone(memory_format=torch.contiguous_format)`, and use that "
            "copy afterwards."
        )
        gloo_fails_too = (
            event.is_transfer
            or (event.kind == "all_to_all" and request.packed)
            or (event.kind in _IN_PLACE and not _is_dense(buffer))
        )
        if gloo_fails_too:
            raise _refuse(event, message, fix)
        yield Hazard.at(event, "not_contiguous", message, _NCCL_RAISES, fix)
        return


def _is_contiguous(tensor: Tensor) -> bool:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.is_contiguous() or (
        tensor.dim() in formats and tensor.is_contiguous(memory_format=formats[tensor.dim()])
    )


def _is_dense(tensor: Tensor) -> bool:
    """Whether it fills one block of memory, in whatever order."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def _to_itself(event: Event) -> Iterator[Hazard]:
    if event.peer == event.rank and not event.by_torch:
        message = f"This {event.kind}'s partner is the rank itself."
        yield Hazard.at(
            event, "unsupported", message, "gloo, which raises", "Copy the tensor instead."
        )


def _dtypes(event: Event) -> Iterator[Hazard]:
    dtype = event.dtype
    if dtype is None:
        return
    if dtype == torch.int16:
        message, fix = f"This {event.call} has the dtype int16.", "Convert to int32."
        if event.op:
            raise _refuse(event, message, fix)
        yield Hazard.at(event, "unsupported", message, "NCCL, which raises", fix, NCCL)
    elif event.op == "premul_sum":
        message, fix = f"This {event.call} uses PREMUL_SUM", "Multiply first, then take the SUM."
        if not (dtype.is_floating_point or dtype.is_complex) or dtype.itemsize == 1:
            raise _refuse(event, f"{message} on {dtype}.", fix)
        if event.by_torch:
            fix = (
                "For FSDP2 on gloo, call `set_force_sum_reduction_for_comms(True)` on each module."
            )
        yield Hazard.at(event, "unsupported", f"{message}.", _GLOO_RAISES, fix)
    elif event.op in ("band", "bor", "bxor"):
        message = f"This {event.call} uses the bitwise reduction {event.op.upper()}."
        fix = "For flags, use MIN or MAX."
        yield Hazard.at(event, "unsupported", message, _NCCL_RAISES, fix, NCCL)
    elif event.op == "avg" and not dtype.is_floating_point:
        message = f"This {event.call} averages integers."
        yield Hazard.at(event, "unsupported", message, _GLOO_RAISES, "Take the SUM, then divide.")
    elif event.op and dtype.is_floating_point and dtype.itemsize == 1:
        message = f"This {event.call} reduces 8-bit floats."
        yield Hazard.at(event, "unsupported", message, _GLOO_RAISES, "Convert to bfloat16.")


def _shapes(request: Request, event: Event) -> Iterator[Hazard]:
    if request.packed and event.kind != "all_to_all":
        piece, whole = _piece_and_whole(request)
        joined = (len(event.group) * piece.shape[0], *piece.shape[1:]) if piece.dim() else None
        if whole.shape != joined:
            yield Hazard.at(
                event,
                "shape",
                f"In this {event.call}, {list(whole.shape)} is not shards of {list(piece.shape)} "
                "concatenated along dimension 0.",
                _GLOO_RAISES,
                "Flatten both tensors for the call, and view the result in any shape afterwards.",
            )
    elif not request.packed and event.kind in ("all_gather", "gather", "scatter", "all_to_all"):
        shapes = sorted({*event.gives, *event.takes})
        if len(shapes) > 1:
            yield Hazard.at(
                event,
                "shape",
                f"This {event.call} has shards of different shapes, such as {list(shapes[0])} and "
                f"{list(shapes[-1])}.",
                "gloo, which raises",
                "Use all_to_all_single with split sizes."
                if event.kind == "all_to_all"
                else "Pad the shards to one shape, and cut the padding off afterwards.",
            )
