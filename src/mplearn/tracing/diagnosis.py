"""Explain why ranks wait forever."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from mplearn.errors import DeadlockError
from mplearn.tracing.call_tables import call_table
from mplearn.tracing.different_calls import explain
from mplearn.tracing.events import Event
from mplearn.tracing.hang_fixes import (
    SAME_COLLECTIVES,
    cycle_cause,
    fix_for_cycle,
    fix_for_missing_call,
)
from mplearn.tracing.hang_summary import HangSummary, summarize_hang
from mplearn.tracing.history import MOST_COMPARED, Histories, Stacks, is_ahead
from mplearn.tracing.locations import Location
from mplearn.tracing.source import in_branches
from mplearn.tracing.unlike import are_alike
from mplearn.wording import count, format_group, format_ranks, paragraph, table

_LISTED_ONE_BY_ONE = 4


@dataclass(frozen=True)
class Wait:
    """A rank that cannot go on until other ranks make a matching call."""

    event: Event
    needs: tuple[int, ...]


def deadlock(waits: Sequence[Wait], returned: Collection[int], traces: Histories) -> DeadlockError:
    cycle = find_cycle(waits)
    lines = [wait_table(waits, returned)]
    if cycle:
        headline = "The ranks wait for one another, so none of them can continue."
        lines.append(f"Wait cycle: {format_cycle(cycle)}")
    else:
        left = {rank for wait in waits for rank in wait.needs if rank in returned}
        absent = format_ranks(left or returned)
        headline = f"A call can never finish, because {absent} returned without making it."
    telling = [w for w in waits if any(rank in returned for rank in w.needs)]
    first = [*telling, *(w for w in waits if w.event.is_transfer), *waits][0]
    calls = calls_on_cycle(waits, cycle)
    skips = (describe_skip(event, traces) for event in [first.event, *calls[:_LISTED_ONE_BY_ONE]])
    skipped = next(filter(None, skips), "")
    stuck = calls or [first.event]
    earlier, advice = explain(stuck, traces, returned)
    lines += [_tally(first, traces), earlier or skipped, *advice.evidence]
    if fix := _surplus_send_fix(waits, returned, traces):
        cause = "surplus_send"
    elif calls:
        cause = cycle_cause(calls)
        fix = SAME_COLLECTIVES if skipped else fix_for_cycle(calls, [w.event for w in waits])
    else:
        cause = _missing_call_cause(first.event, skipped)
        fix = fix_for_missing_call(first.event, cause)
    if advice.is_specific and not any(event.kind == "new_group" for event in stuck):
        fix = advice.fix
    fails_on = "gloo; NCCL ignores tags" if cause == "tag_mismatch" else "gloo and NCCL"
    text = "\n".join([headline, *filter(None, lines), f"Fails on: {fails_on}.", f"Fix: {fix}"])
    error = DeadlockError(paragraph(text), tuple(waits), cycle, cause)
    error._hang = summarize_waits("Stuck here", waits, traces, returned, cycle)
    return error


def summarize_waits(
    title: str,
    waits: Sequence[Wait],
    traces: Sequence[Sequence[Event]],
    returned: Collection[int],
    cycle: Sequence[int],
) -> HangSummary:
    needs = {wait.event.rank: wait.needs for wait in waits}
    return summarize_hang(title, [wait.event for wait in waits], traces, needs, returned, cycle)


def find_cycle(waits: Sequence[Wait]) -> tuple[int, ...]:
    """Ranks that each wait for the next, the last for the first. Empty if there are none."""
    needs = {wait.event.rank: wait.needs for wait in waits}
    dead_ends: set[int] = set()
    for start in needs:
        path = {start: iter(needs[start])}  # a dict, for its order and its quick lookup
        while path:
            rank = next(reversed(path))
            awaited = next((r for r in path[rank] if r in needs and r not in dead_ends), None)
            if awaited is None:
                dead_ends.add(rank)
                del path[rank]
            elif awaited in path:
                ranks = list(path)
                return tuple(ranks[ranks.index(awaited) :])
            else:
                path[awaited] = iter(needs[awaited])
    return ()


def format_cycle(cycle: Sequence[int]) -> str:
    ranks = [f"rank {rank}" for rank in (*cycle, cycle[0])]
    return " → ".join(ranks if len(ranks) <= 7 else [*ranks[:3], "...", *ranks[-2:]])


def wait_table(waits: Sequence[Wait], returned: Collection[int] = ()) -> str:
    return call_table([wait.event for wait in waits], lambda e: f"in {e.describe()}", returned)


def calls_on_cycle(waits: Sequence[Wait], cycle: Sequence[int]) -> list[Event]:
    by_rank = {wait.event.rank: wait.event for wait in waits}
    return [by_rank[rank] for rank in cycle]


def _missing_call_cause(event: Event, skipped: str) -> str:
    if event.is_transfer:
        return "unmatched_p2p"
    return "skipped_collective" if skipped else "missing_collective"


def _surplus_send_fix(waits: Sequence[Wait], returned: Collection[int], traces: Histories) -> str:
    """Two sends that face each other look like a wrong order, which batching would fix.

    But in a pipeline whose last stage has finished, every microbatch has been sent already.
    """
    stuck = {wait.event.rank: wait.event for wait in waits if wait.event.kind == "send"}

    def sent(rank: int, peer: int | None) -> int:
        return traces.started(rank, "send", peer)

    for send in stuck.values():
        facing = stuck.get(send.peer) if send.peer is not None else None
        if not facing or facing.peer != send.rank:
            continue
        started = sent(send.rank, send.peer)
        if started <= sent(facing.rank, send.rank):
            continue
        for last, received in _finished_after(facing.rank, returned, traces):
            if received < started:
                return (
                    f"Rank {last}, a later stage, returned after {count(received, 'receive')}. So "
                    f"rank {send.rank}'s send number {started} probably has no matching receive. "
                    "Look for a loop that runs more times than there are microbatches, such as a "
                    "warm-up that is not limited to the number of microbatches."
                )
    return ""


def _finished_after(
    rank: int, returned: Collection[int], traces: Histories
) -> Iterator[tuple[int, int]]:
    """The returned ranks down the chain that `rank` feeds, with their receives from upstream."""
    feeders = map(traces.first_transfer, range(len(traces)))
    fed_by = {e.peer: e.rank for e in feeders if e and e.kind == "recv"}
    while (after := fed_by.pop(rank, None)) is not None:
        if after in returned:
            yield after, traces.started(after, "recv", rank)
        rank = after


def _collectives(event: Event, rank: int, traces: Histories) -> int:
    return traces.started(rank, "collective", group=event.group_key)


def _tally(wait: Wait, traces: Histories) -> str:
    """How many calls each side has made, where a loop makes that worth knowing."""
    event = wait.event
    if not wait.needs or event.kind == "new_group":
        return ""
    other = wait.needs[0]
    if event.is_transfer:
        sender, receiver = (event.rank, other) if event.kind == "send" else (other, event.rank)
        sends = traces.started(sender, "send", receiver, event.group_key)
        receives = traces.started(receiver, "recv", sender, event.group_key)
        if min(sends, receives) == 0 or sends == receives:
            return ""
        return (
            f"Rank {sender} has started {count(sends, 'send')} to rank {receiver}, and "
            f"rank {receiver} has started {count(receives, 'receive')} from rank {sender}."
        )
    mine, theirs = (_collectives(event, rank, traces) for rank in (event.rank, other))
    if theirs == 0:
        return ""
    return (
        f"On {format_group(event.group, event.group_name)}, rank {event.rank} has started "
        f"{count(mine, 'collective')} and rank {other} has started {theirs}."
    )


def describe_skip(event: Event, traces: Histories) -> str:
    """Where one rank skipped a collective, so that later ones paired up wrongly.

    Partners may call from different lines, so that alone shows nothing. The evidence is that one
    rank is already at a line which another only reaches later.
    """
    if event.is_transfer:
        return ""
    first_turn, collectives = traces.collectives(event.group_key)
    by_history: dict[Stacks, list[int]] = defaultdict(list)
    for rank in event.group:
        by_history[tuple(e.stack for e in collectives[rank])].append(rank)
    histories = list(by_history)[:MOST_COMPARED]
    # In a loop either side could be the one ahead. Suspect the one with fewer calls or ranks.
    histories.sort(
        key=lambda h: (_collectives(event, by_history[h][0], traces), len(by_history[h]))
    )
    for turn in range(max(map(len, histories))):
        arrived = [history for history in histories if len(history) > turn]
        for ahead, behind in itertools.permutations(arrived, 2):
            if is_ahead(ahead, behind, turn):
                one, other = (collectives[by_history[h][0]][turn] for h in (ahead, behind))
                if are_alike(one, other) or in_branches(one.stack, other.stack):
                    continue  # one collective, which the ranks take turns to make from two lines
                skipped, instead = _first_difference(behind[turn], ahead[turn])
                rows = [
                    (format_ranks(by_history[behind]), skipped.with_source()),
                    (format_ranks(by_history[ahead]), instead.with_source()),
                ]
                return (
                    f"The ranks first differ at their collective number {first_turn + turn + 1}:\n"
                    f"{table(rows)}\n"
                    f"It seems that {rows[1][0]} skipped {skipped}. Collectives are matched only by "
                    "their order, so each later one was matched with the wrong call."
                )
    return ""


def _first_difference(
    one: tuple[Location, ...], other: tuple[Location, ...]
) -> tuple[Location, Location]:
    """The innermost lines at which two stacks differ; both may end in one shared helper."""
    return next(((a, b) for a, b in zip(one, other) if a != b), (one[-1], other[-1]))
