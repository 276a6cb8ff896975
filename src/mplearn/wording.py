"""One way to write ranks, tensors, sizes and tables in every message."""

from __future__ import annotations

import functools
import itertools
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_WIDTH = 84  # what a notebook shows on a laptop
_SHOWN_SPANS = 6


def format_numbers(numbers: Iterable[int]) -> str:
    """ "0-3, 6, 8", cut short if it would not fit a line."""
    spans = []
    for _, pairs in itertools.groupby(enumerate(sorted(set(numbers))), lambda p: p[1] - p[0]):
        span = [number for _, number in pairs]
        spans += [f"{span[0]}-{span[-1]}"] if len(span) > 2 else [str(n) for n in span]
    if len(spans) > _SHOWN_SPANS:
        spans = [*spans[:3], "...", spans[-1]]
    return ", ".join(spans)


def format_ranks(ranks: Iterable[int]) -> str:
    distinct = set(ranks)
    return f"rank{'s' if len(distinct) != 1 else ''} {format_numbers(distinct)}"


@functools.lru_cache(maxsize=64)
def format_group(ranks: tuple[int, ...], name: str) -> str:
    if name == "0":
        return "the world"
    # torch numbers groups in the order of their creation, or names them by a long hash.
    return f"group {name[:8]} ({format_ranks(ranks)})"


def format_tensor(shape: Sequence[int], dtype: torch.dtype | None) -> str:
    return "" if dtype is None else f"{list(shape)} {str(dtype).removeprefix('torch.')}"


def format_bytes(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= 10 * scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:,.0f} B"


def format_list(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths)) for row in rows)
    return "\n".join((indent + line).rstrip() for line in lines)


def paragraph(text: str) -> str:
    """Wrap prose. Indented lines are tables or code, and stay as they are."""
    return "\n".join(
        line
        if line.startswith(" ")
        else textwrap.fill(line, _WIDTH, break_long_words=False, break_on_hyphens=False)
        for line in text.split("\n")
    )
