"""Show the calls of many ranks in a few rows."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from mplearn.tracing.events import Event
from mplearn.tracing.purposes import describe_purpose
from mplearn.wording import format_ranks, table

_LISTED_ONE_BY_ONE = 4
_SHOWN_ROWS = 12
_WIDTH = 100


def call_table(
    events: Iterable[Event], describe: Callable[[Event], str], returned: Collection[int] = ()
) -> str:
    """Ranks, call and line, and below them what the call carries. Similar ranks share a row."""
    rows = call_rows(events, describe)
    if returned:
        rows.append((format_ranks(returned), "returned", "", ""))
    indent = " " * (4 + max((len(row[0]) for row in rows), default=0))
    lines = []
    for line, row in zip(table([row[:3] for row in rows]).split("\n"), rows):
        lines += [line, *(indent + part for part in textwrap.wrap(row[3], _WIDTH - len(indent)))]
    return "\n".join(lines)


def meeting_table(
    events: Sequence[Event], describe: Callable[[Event], str] = Event.describe
) -> str:
    """For calls that are matched. If they share a helper, it also shows where that was called."""
    text = call_table(events, describe)
    stacks = [event.stack for event in events]
    depth = next((depth for depth, lines in enumerate(zip(*stacks)) if len(set(lines)) > 1), 0)
    if not depth:
        return text
    ranks_at: defaultdict[str, list[int]] = defaultdict(list)
    for event in events:
        ranks_at[event.stack[depth].with_source()].append(event.rank)
    rows = [(format_ranks(ranks), line) for line, ranks in ranks_at.items()][:_SHOWN_ROWS]
    return f"{text}\nThe ranks came there from different lines:\n{table(rows)}"


def call_rows(events: Iterable[Event], describe: Callable[[Event], str]) -> list[tuple[str, ...]]:
    by_line: defaultdict[object, defaultdict[str, list[int]]]
    by_line = defaultdict(lambda: defaultdict(list))
    endings = {}
    for event in events:
        purpose = describe_purpose(event)
        line = event.location, event.kind, event.shape, event.dtype, purpose
        by_line[line][describe(event)].append(event.rank)
        endings[line] = event.location.with_source(), purpose
    rows: list[tuple[str, ...]] = []
    for line, ending in endings.items():
        calls = list(by_line[line].items())
        shown = calls if len(calls) <= _LISTED_ONE_BY_ONE else calls[:2]
        rows += [(format_ranks(ranks), call, *ending) for call, ranks in shown]
        if others := [rank for _, ranks in calls[len(shown) :] for rank in ranks]:
            rows.append((format_ranks(others), "the same, with other peers", *ending))
    if len(rows) > _SHOWN_ROWS:
        rows[_SHOWN_ROWS:] = [("...", f"and {len(rows) - _SHOWN_ROWS} more", "", "")]
    return rows
