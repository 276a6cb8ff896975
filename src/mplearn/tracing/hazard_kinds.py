"""Every kind of hazard. This file imports no torch, so that a wrong `--ignore` is refused at once."""

from collections.abc import Iterable

from mplearn.errors import UsageError

GLOO, NCCL, BOTH = ("gloo",), ("nccl",), ("gloo", "nccl")

# The backends on which a hazard of each kind fails, unless the hazard itself names others.
KINDS: dict[str, tuple[str, ...]] = {
    "ordering": NCCL,
    "tags": NCCL,
    "any_source": NCCL,
    "half_batched": NCCL,
    "early_batch": NCCL,
    "batch_handles": NCCL,
    "waited_twice": GLOO,
    "never_waited": BOTH,
    "no_partner": NCCL,
    "used_before_wait": BOTH,
    "stream_race": BOTH,
    "reduce_off_root": GLOO,
    "not_contiguous": NCCL,
    "shape": GLOO,
    "unsupported": GLOO,
    "unlike_calls": BOTH,
    "group_creation": NCCL,
    "device": BOTH,
    "no_main_guard": BOTH,
    "file_race": BOTH,
    "hash_order": BOTH,
    "replica_drift": BOTH,
    "skipped_step": BOTH,
    "stale_optimizer": BOTH,
    "same_batch": BOTH,
    "same_order": BOTH,
    "out_of_memory": BOTH,
}


def known_kinds(kinds: str | Iterable[str]) -> list[str]:
    """`kinds` as a list. Raises `UsageError` for a name that is not a kind."""
    listed = list(kinds) if isinstance(kinds, Iterable) and not isinstance(kinds, str) else [kinds]
    for kind in listed:
        if not isinstance(kind, str) or kind not in KINDS:
            raise UsageError(
                f"Cannot ignore {kind!r:.60}: it is not a kind of hazard. "
                f"The kinds are: {', '.join(sorted(KINDS))}."
            )
    return listed
