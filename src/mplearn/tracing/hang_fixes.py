"""Name the cause of a hang, and advise only what the evidence supports.

A stuck rank's later calls are unknown. So a call without a partner may be in the wrong order, or
its partner may never come, and the advice for a deadlock must allow for both.
"""

from collections import Counter
from collections.abc import Sequence

from mplearn.tracing.events import Event

SAME_COLLECTIVES = (
    "Every member of a group must call the same collectives, in the same order. Look for a "
    "collective that only some ranks reach: under an `if`, after an early return, or in a loop "
    "whose length depends on the rank's data."
)
UNUSED_PARAMETERS = (
    "DDP waits for a gradient for every parameter. If some are unused in some steps, pass "
    "`find_unused_parameters=True` to DDP. If they are never used, remove them, or call "
    "`requires_grad_(False)` on them before you create DDP."
)
_SAME_GROUPS = (
    "Every rank must call dist.new_group for every group, in the same order, even for a group that "
    "it is not in. Create all groups at start-up, outside any `if` on the rank."
)
_BATCH_OR_REORDER = (
    "A send can finish only after its receive has started. Put the sends and receives that must "
    "run together in one dist.batch_isend_irecv, or let some ranks send first while their peers "
    "receive first."
)
# By `DeadlockError.cause`. `{call}` is the call of `{rank}`, which waits for `{other}`.
FIXES = {
    "tag_mismatch": (
        "A send matches only a receive with the same tag. Remove the tags, because NCCL ignores "
        "them, and receive the messages in the order in which they are sent."
    ),
    "group_order": (
        "Check whether rank {other} ever calls the {call} that rank {rank} is in. If it does not, "
        "look for an `if` or a loop around that call: every member of the group must make it. If "
        "it calls it later, put the calls in the same order on every rank."
    ),
    "p2p_cycle": _BATCH_OR_REORDER,
    "p2p_against_collective": (
        "Check whether rank {other} ever makes the call that matches rank {rank}'s {call}. If it "
        "does not, look for an `if`, or for a loop that runs longer on one side. If it makes the "
        "call later, put the calls in the same order on both ranks."
    ),
    "unmatched_p2p": (
        "Rank {rank}'s {call} has no matching call. Each send needs one receive with the same "
        "group and tag. `src` and `dst` are global ranks, also in a subgroup."
    ),
    "missing_collective": SAME_COLLECTIVES,
    "skipped_collective": SAME_COLLECTIVES,
}


def cycle_cause(cycle: Sequence[Event]) -> str:
    """In `cycle`, each call waits for the rank of the next one."""
    pair = _send_and_its_receive(cycle)
    if all(event.is_transfer for event in cycle) and not pair:
        return "p2p_cycle"
    if len({event.group_key for event in cycle}) > 1:
        return "group_order"
    return "tag_mismatch" if pair else "p2p_against_collective"


def fix_for_cycle(cycle: Sequence[Event], stuck: Sequence[Event]) -> str:
    cause = cycle_cause(cycle)
    if any(event.kind == "new_group" for event in cycle):
        return _SAME_GROUPS
    if cause == "group_order" and _send_and_its_receive(cycle):
        return "This send and its receive are on different groups. Pass the same `group` to both."
    if cause == "tag_mismatch":
        return FIXES[cause]
    if cause == "p2p_cycle":
        return _fix_for_p2p_cycle(cycle)
    if cause == "group_order" and _at_one_line(cycle):
        return (
            "The ranks are at the same line, but on different groups. All members of a group must "
            "pass that group here. In a loop, they must visit the groups in the same order."
        )
    ranks_at = Counter(event.stack for event in stuck)
    # Suspect the call that the fewest ranks are in. Among equals, the one that involves the fewest.
    suspect, other = min(
        zip(cycle, [*cycle[1:], cycle[0]]),
        key=lambda pair: (ranks_at[pair[0].stack], not pair[0].is_transfer, len(pair[0].group)),
    )
    template = FIXES["p2p_against_collective" if suspect.is_transfer else "group_order"]
    return template.format(rank=suspect.rank, call=suspect.call, other=other.rank)


def fix_for_missing_call(event: Event, cause: str) -> str:
    if event.kind == "new_group":
        return _SAME_GROUPS
    return FIXES[cause].format(rank=event.rank, call=event.call)


def fix_for_order(cycle: Sequence[Event]) -> str:
    """For a run that has finished. Every call found its partner, so only the order is wrong."""
    if not all(event.is_transfer for event in cycle):
        return "Make these calls in the same order on every rank, even if their groups differ."
    if len({event.group_key for event in cycle}) > 1:
        return "Reorder these calls, so that one rank sends while its peer receives on that group."
    return _BATCH_OR_REORDER


def _fix_for_p2p_cycle(cycle: Sequence[Event]) -> str:
    if all(event.kind == "recv" for event in cycle):
        return (
            "Each of these ranks waits to receive, and none sends. If their sends come later, let "
            "some ranks send first, or put each rank's calls in one dist.batch_isend_irecv. If a "
            "send never comes, look for a loop that runs longer on one side."
        )
    if all(event.kind == "send" for event in cycle):
        one_group = len({event.group_key for event in cycle}) == 1  # a batch has only one
        return _BATCH_OR_REORDER if one_group else fix_for_order(cycle)
    return (
        "Check that `src` and `dst` name the right peers. They are global ranks, also in a "
        "subgroup. If they do, reorder the calls, or put them in one dist.batch_isend_irecv."
    )


def _send_and_its_receive(cycle: Sequence[Event]) -> bool:
    """Whether two ranks do what the other needs, so that only a tag or a group keeps them apart."""
    return len(cycle) == 2 and {event.kind for event in cycle} == {"send", "recv"}


def _at_one_line(cycle: Sequence[Event]) -> bool:
    return bool(cycle[0].stack) and len({(event.stack, event.kind) for event in cycle}) == 1
