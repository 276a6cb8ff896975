"""What gloo and NCCL do with buffers that are not contiguous.

A backend may refuse such a buffer, copy it, or move its memory as it lies. The last is right only
if the buffer has no gaps, and every buffer that it exchanges values with has the same order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from mplearn.errors import MismatchError
from mplearn.tracing.events import Event
from mplearn.tracing.hazards import BACKEND_NAMES, Hazard
from mplearn.tracing.memory_order import Arrangement, Density, Strides

_FIX = (
    "Pass a contiguous copy, `x.clone(memory_format=torch.contiguous_format)`, and use that copy "
    "afterwards."
)
_RAISES, _WRONG = "raises", "gives wrong numbers"


class _Use(NamedTuple):
    accepts: Density  # it raises for anything looser
    moves: Literal["a copy", "a clone", "memory"]  # a clone keeps the order, and closes the gaps


_COPIES, _CLONES = _Use(Density.GAPS, "a copy"), _Use(Density.GAPS, "a clone")
_UNCHECKED, _DENSE = _Use(Density.GAPS, "memory"), _Use(Density.PERMUTED, "memory")
_CHECKED, _STRICT = _Use(Density.CHANNELS_LAST, "memory"), _Use(Density.CONTIGUOUS, "memory")
_CHECKED_COPY = _Use(Density.CHANNELS_LAST, "a copy")

# gloo's use of the inputs and of the outputs, then NCCL's.
_USES = {
    **dict.fromkeys(["send", "recv"], (_STRICT, _STRICT, _DENSE, _DENSE)),
    **dict.fromkeys(
        ["all_reduce", "reduce", "broadcast"], (_UNCHECKED, _UNCHECKED, _CHECKED, _CHECKED)
    ),
    "all_reduce_coalesced": (_COPIES, _COPIES, _DENSE, _DENSE),
    "all_gather": (_COPIES, _COPIES, _CHECKED_COPY, _COPIES),
    "all_gather_coalesced": (_COPIES, _COPIES, _COPIES, _COPIES),  # NCCL has no such call
    "all_gather_single": (_COPIES, _COPIES, _CHECKED, _CHECKED),
    "all_gather_single_coalesced": (_COPIES, _COPIES, _UNCHECKED, _UNCHECKED),
    "reduce_scatter": (_CLONES, _UNCHECKED, _COPIES, _CHECKED_COPY),
    "reduce_scatter_single": (_CLONES, _COPIES, _UNCHECKED, _UNCHECKED),
    "reduce_scatter_single_coalesced": (_CLONES, _COPIES, _UNCHECKED, _UNCHECKED),
    "gather": (_COPIES, _COPIES, _CHECKED, _UNCHECKED),
    "scatter": (_UNCHECKED, _UNCHECKED, _UNCHECKED, _UNCHECKED),
    "all_to_all": (_COPIES, _COPIES, _CHECKED, _CHECKED),
    "all_to_all_single": (_CHECKED, _UNCHECKED, _CHECKED, _CHECKED),
}


def check_strides(partners: Sequence[Event]) -> list[Hazard]:
    """Raise `MismatchError` if these matched calls fail on both backends. Return their hazards."""
    odd = {event: event._strides for event in partners if event._strides}
    if not odd:
        return []
    form = next(iter(odd.values())).form
    failures = {
        backend: failure
        for backend, uses in (("gloo", _USES[form][:2]), ("nccl", _USES[form][2:]))
        if (failure := _failure(partners, uses, is_cut="_single" in form))
    }
    phrases = [f"{BACKEND_NAMES[backend]}, which {how}" for backend, how in failures.items()]
    passes = [f"; {name} passes" for key, name in BACKEND_NAMES.items() if key not in failures]
    fails_on = ", and ".join(phrases) + "".join(passes)
    hazards = [
        Hazard.at(event, "not_contiguous", _describe(event, strides), fails_on, _FIX, (*failures,))
        for event, strides in odd.items()
    ]
    if not passes:
        raise MismatchError(str(hazards[0]), tuple(e.rank for e in odd), "invalid_buffer")
    return hazards if failures else []


def _failure(partners: Sequence[Event], uses: Sequence[_Use], is_cut: bool) -> str | None:
    """`is_cut`: the backend finds each rank's shard by cutting a buffer's memory into blocks."""
    used = [
        (use, buffer)
        for event in partners
        for use, buffers in zip(uses, _arrangements(event))
        for buffer in buffers
    ]
    if any(buffer.density > use.accepts for use, buffer in used):
        return _RAISES
    as_they_lie = [buffer for use, buffer in used if use.moves == "memory"]
    is_wrong = (
        len({buffer.order for use, buffer in used if use.moves != "a copy"}) > 1
        or any(buffer.density == Density.GAPS for buffer in as_they_lie)
        or (is_cut and not all(buffer.has_whole_rows for buffer in as_they_lie))
    )
    # In a group of one rank, the other calls move nothing or copy by the strides.
    return _WRONG if is_wrong and (len(partners) > 1 or is_cut) else None


def _arrangements(event: Event) -> tuple[Sequence[Arrangement], ...]:
    if event._strides:
        return event._strides.inputs, event._strides.outputs
    return tuple([Arrangement()] if shards else [] for shards in (event.gives, event.takes))


def _describe(event: Event, strides: Strides) -> str:
    buffer = max(strides.inputs + strides.outputs, key=lambda buffer: buffer.density)
    return (
        f"This {event.call} got a buffer that is not contiguous: shape {list(buffer.shape)}, "
        f"strides {list(buffer.strides)}. A column slice or a transpose is like that, and "
        "backends move one contiguous block of memory."
    )
