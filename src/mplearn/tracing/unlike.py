"""Tell whether two calls that meet are one collective, or different ones."""

from __future__ import annotations

from mplearn.tracing.events import Event
from mplearn.tracing.source import comes_too, may_be_alternatives

# Such a call has one right partner: torch's same call on another rank.
_PAIRED_BY_TORCH = ("ddp", "fsdp", "join", "batch_norm")


def _role(event: Event) -> str:
    return "ddp_bucket" if event.role == "ddp_hook" else event.role


def are_alike(one: Event, other: Event) -> bool:
    """Whether they surely carry the same thing, whatever their lines."""
    a, b = one.purpose, other.purpose
    if not (a and b) or _role(one) != _role(other):
        return one.occasion == "joined" and not a.role if a else other.occasion == "joined"
    if a.role.startswith(_PAIRED_BY_TORCH):
        return not are_unlike(one, other)
    return a.role == "gradient" and a.names == b.names


def are_unlike(one: Event, other: Event) -> bool:
    """Whether they surely carry different things, even if their buffers agree."""
    if any(e._may_be_zeros or (e.occasion == "joined" and not e.role) for e in (one, other)):
        return False  # a rank with nothing to add may stand in for any call
    a, b = one.purpose, other.purpose
    if _role(one) != _role(other):
        # A communication hook is the program's own code, and not all of its calls are recognised.
        roles = {one.role, other.role} - {"ddp_hook"}
        if any(role.startswith(_PAIRED_BY_TORCH) for role in roles):
            return True
    elif a and b:
        if a.number and b.number and a.number != b.number:
            return True
        # Ranks that hold different sets of names may mean the same thing by different names.
        if a.family and a.family == b.family and a.names != b.names:
            # Tied weights have different names too, but they have equal values.
            is_tied = str(a.values) == str(b.values)  # as text, so that NaN equals NaN
            return a.role != "gradient" or (one.location == other.location and not is_tied)
    return _differ_in_autograd(one, other)


def _differ_in_autograd(one: Event, other: Event) -> bool:
    if one.phase == other.phase == "backward":
        return bool(
            one._function and other._function and one._function.turn != other._function.turn
        )
    forward, backward = (one, other) if other.phase == "backward" else (other, one)
    return (
        bool(forward._function) and backward.phase == "backward" and backward.role != "recomputed"
    )


def have_other_keys(one: Event, other: Event) -> bool:
    a, b = one.purpose, other.purpose
    return bool(a and b and a.role == b.role == "entry" and a.names != b.names)


def differ_in_purpose(one: Event, other: Event) -> bool:
    """For calls whose buffers disagree. That is evidence already, so less is needed."""
    a, b = one.purpose, other.purpose
    if one.kind != other.kind or ("object" in one.call) != ("object" in other.call):
        return True
    if are_unlike(one, other) or have_other_keys(one, other):
        return True
    if a and b and _role(one) == _role(other):
        is_named = a.role in ("fsdp_parameters", "fsdp_gradients", "entries")
        return a.names != b.names and (is_named or (a.role == "gradient" and a.family == b.family))
    return (
        one.phase != other.phase
        or one.by_torch != other.by_torch
        or any(e.role.startswith(_PAIRED_BY_TORCH) for e in (one, other))
    )


def differ_in_line(one: Event, other: Event) -> bool:
    """For calls whose buffers disagree. One collective is often written in two branches."""
    if one.stack == other.stack or are_alike(one, other):
        return False
    if comes_too(one.stack, other.stack) or comes_too(other.stack, one.stack):
        return True
    return one.root is None and not may_be_alternatives(one.stack, other.stack)
