"""Read a table of numbers from a text file, however an editor or a spreadsheet saved it."""

from __future__ import annotations

import contextlib
import csv
import gzip
import io
import itertools
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mplearn.datasets.encodings import NotText, open_encoded
from mplearn.wording import count

MAX_NUMBERS = 100_000_000  # 400 MB in memory, or about 127,000 images of 28×28
MAX_CHARACTERS = 3_000_000_000  # room for that many at full precision
MAX_LINE = 10_000_000

_SEPARATORS = ",;\t| "  # a space stands for any run of white space
_SAMPLE_LINES, _BATCH_NUMBERS = 100, 200_000
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_MISSING = re.compile(r"[+-]?(nan|inf)|n/?a|null|none|\?|-|#.*", re.IGNORECASE)
_BLANK = re.compile(r"""[\s,;|"']*|```[a-z]*\s*""")  # or the fence round a pasted table
# A spreadsheet's #N/A, #REF! or #### in the first cell is a damaged row, not a comment.
_COMMENT = re.compile(r"""\s*"?(?!#(N/A|[A-Z/0]+[!?]|#*)"?[,;\t|]|#(N/A|[A-Z/0]+[!?]) )(#|%|//)""")
_END_COMMENT = re.compile(r"\s#\s.*")


class TableError(Exception):
    """What is wrong with a file and how to mend it, for the caller to put after the file's name."""


class Line(NamedTuple):
    number: int
    text: str


@dataclass(frozen=True)
class Table:
    values: np.ndarray  # [rows, columns], float32
    lines: np.ndarray  # [rows]: each row's line number in the file
    names: list[str]  # one for each column, or none
    notes: list[str]  # what was left out


@dataclass(frozen=True)
class _Layout:
    separator: str
    indent: int  # empty columns to the left of the table
    width: int

    def cells(self, text: str) -> list[str]:
        cells = _cells(text, self.separator)
        return cells if any(cells[: self.indent]) else cells[self.indent :]


def read_table(path: str | os.PathLike[str]) -> Table:
    """Every line must be a row of numbers, a comment, blank, or text above the first row."""
    try:
        with contextlib.ExitStack() as files:
            return _parse(_lines(_open_text(path, files)))
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise TableError("its gzip data is damaged or cut short. Fetch it again.") from None
    except OSError as error:
        raise TableError(f"cannot be read ({error.strerror}). Check the path.") from None


def _open_text(path: str | os.PathLike[str], files: contextlib.ExitStack) -> io.TextIOWrapper:
    try:
        stream, encoding = open_encoded(path, files)
    except NotText as error:
        unpack, save = "Unpack it, or save it as CSV.", "Save the numbers as CSV, one row a line."
        raise TableError(f"{error}. {unpack if error.is_archive else save}") from None
    # Numbers read alike in every 8-bit encoding, and a bad byte among them is still no number.
    return files.enter_context(io.TextIOWrapper(stream, encoding, errors="replace"))


def _lines(text: io.TextIOWrapper) -> Iterator[Line]:
    """The lines that are not blank."""
    characters = 0
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise TableError(
                f"line {number} is over the limit of {MAX_LINE:,} characters. Put one row on a line."
            )
        if (characters := characters + len(line)) > MAX_CHARACTERS:
            raise TableError(f"is over the limit of {MAX_CHARACTERS:,} characters. Use fewer rows.")
        line = line.strip("\n\ufeff\x1a")  # joined files keep their marks; DOS ends with Ctrl-Z
        if not _BLANK.fullmatch(line):
            yield Line(number, _END_COMMENT.sub("", line) if "#" in line.lstrip()[1:] else line)


def _parse(lines: Iterator[Line]) -> Table:
    comments: list[Line] = []  # only the last few above the table: one may be its header
    comment_count = 0

    def without_comments() -> Iterator[Line]:
        nonlocal comment_count
        in_table = False
        for line in lines:
            if not _COMMENT.match(line.text):
                in_table = in_table or _mostly_numbers(line.text)
                yield line
                continue
            comment_count += 1
            if not in_table:
                comments[:] = [*comments[-_SAMPLE_LINES:], line]

    rest = without_comments()
    sample = list(itertools.islice(rest, _SAMPLE_LINES))
    layout = _find_layout(sample)
    above = list(itertools.takewhile(lambda line: _is_heading(line, layout), sample))
    rows = itertools.chain(sample[len(above) :], rest)
    values, numbers, repeats = _read_rows(rows, layout, {line.text for line in above})

    headings = [line.text for line in above] + [c.text.lstrip('#%/ "') for c in reversed(comments)]
    names = next((n for text in headings if len(n := layout.cells(text)) == layout.width), [])
    notes = [f"took line {line.number} for a header or title" for line in above[:3]]
    notes += [f"and {len(above) - 3} more such lines"] * (len(above) > 3)
    notes += [f"skipped {count(repeats, 'repeated header')}"] * bool(repeats)
    notes += [f"skipped {count(comment_count, 'comment line')}"] * bool(comment_count)
    return Table(values, numbers, names, notes)


def _split(text: str, separator: str) -> list[str]:
    if '"' not in text:
        return text.split(None if separator == " " else separator)
    try:
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return [text]
    if len(cells) == 1 and '"' not in cells[0]:  # a spreadsheet had the whole row in one cell
        return _split(cells[0], separator)
    return cells


def _cells(text: str, separator: str) -> list[str]:
    cells = [cell.strip().strip("'").replace("−", "-") for cell in _split(text, separator)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _numbers_in(cells: Iterable[str]) -> int:
    return sum(_NUMBER.fullmatch(cell) is not None for cell in cells)


def _mostly_numbers(text: str) -> bool:
    words = re.findall(r"""[^\s,;|"']+""", text)
    return 2 * (_numbers_in(words) + sum(bool(_MISSING.fullmatch(w)) for w in words)) > len(words)


def _find_layout(sample: list[Line]) -> _Layout:
    """The layout that most of the first rows have, so that an odd one is blamed even if first."""
    votes: Counter[_Layout] = Counter()
    for line in sample:
        if not _mostly_numbers(line.text):
            continue
        splits = {s: _cells(line.text, s) for s in _SEPARATORS if s in line.text or s == " "}
        # "0,5;0,25;7" has numbers between its commas too, but only ";" leaves nothing else.
        separator = max(splits, key=lambda s: _fit(splits[s]))
        cells = splits[separator]
        indent = next((i for i, cell in enumerate(cells) if cell), 0)
        if len(cells) - indent > 1 and _numbers_in(cells):
            votes[_Layout(separator, indent, len(cells) - indent)] += 1
    if not sample:
        raise TableError("has no rows. Write one row of numbers on each line.")
    if not votes:
        line = sample[-1]
        raise TableError(
            f"has no rows of numbers: line {line.number} is {_quoted(line.text)}. Write one row on "
            "each line, with commas, semicolons, tabs or spaces between its numbers."
        )
    return max(votes, key=lambda layout: (votes[layout], -layout.indent, layout.width))


def _fit(cells: list[str]) -> tuple[bool, float]:
    numbers = _numbers_in(cells)
    return numbers > 0 and len(cells) > 1, numbers / max(1, sum(map(bool, cells)))


def _is_heading(line: Line, layout: _Layout) -> bool:
    """Whether a line above the first row is a header or a title, and not a damaged row."""
    cells = layout.cells(line.text)
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    counts_up = any(numbers == [str(n + i) for i in range(len(numbers))] for n in (0, 1))
    if counts_up and len(cells) == layout.width and len(numbers) >= max(2, layout.width - 2):
        # pandas names columns 0, 1, 2, ... A short row could count up by chance.
        if len(numbers) == layout.width < 10:
            raise TableError(
                f"line {line.number}, {_quoted(line.text)}, could be column numbers or a row. "
                "If it is a header, start it with #. If it is a row, move it down."
            )
        return True
    if _mostly_numbers(line.text):
        return False
    if len(cells) != layout.width or not all(cells):
        return True
    # A full line of names has no number in it, and no name like "0px" twice.
    numbered = [cell for cell in cells if cell[0].isdigit()]
    return not numbers and len(set(numbered)) == len(numbered)


def _read_rows(
    rows: Iterator[Line], layout: _Layout, headings: set[str]
) -> tuple[np.ndarray, np.ndarray, int]:
    """The values, their line numbers, and how often a heading came again."""
    blocks, numbers, repeats, total = [], [], 0, 0
    while batch := list(itertools.islice(rows, max(1, _BATCH_NUMBERS // layout.width))):
        kept = [line for line in batch if line.text not in headings]
        repeats += len(batch) - len(kept)
        if (total := total + len(kept) * layout.width) > MAX_NUMBERS:
            raise TableError(
                f"is over the limit of {MAX_NUMBERS:,} numbers. Keep at most "
                f"{MAX_NUMBERS // layout.width:,} of these rows."
            )
        if kept:
            block = _read_quickly(kept, layout)
            if block is None:
                block = np.array([_read_carefully(line, layout) for line in kept], np.float32)
            blocks.append(block)
            numbers.append(np.array([line.number for line in kept]))
    if not blocks:
        raise TableError("has a header and no rows. Write one row of numbers on each line.")
    return np.concatenate(blocks), np.concatenate(numbers), repeats


def _read_quickly(batch: list[Line], layout: _Layout) -> np.ndarray | None:
    """NumPy's parser is many times faster, but takes only tidy rows and explains nothing."""

    def tidy(text: str) -> str:
        if '"' in text or layout.separator == " ":
            text = "|".join(_split(text, layout.separator))
        else:
            text = text.replace(layout.separator, "|")
        return text.removeprefix("|" * layout.indent).replace(",", ".").rstrip("| ")

    try:
        texts = [tidy(line.text) for line in batch]
        block = np.loadtxt(texts, np.float32, comments=None, delimiter="|", ndmin=2)
    except ValueError:
        return None
    return block if block.shape == (len(batch), layout.width) and np.isfinite(block).all() else None


def _read_carefully(line: Line, layout: _Layout) -> list[float]:
    cells = layout.cells(line.text)
    if len(cells) != layout.width:
        raise TableError(
            f"line {line.number}, {_quoted(line.text)}, has {count(len(cells), 'value')} where "
            f"other rows have {layout.width}. Mend the row, or start the line with # to skip it."
        )
    values = []
    for column, cell in enumerate(cells, 1):
        value = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else None
        if value is None or abs(value) > 1e38:
            problem = f"{_quoted(cell)} is not a usable number" if cell else "the value is missing"
            raise TableError(
                f"line {line.number}, column {column}: {problem}. Write a number there, start the "
                "line with # to skip it, or delete the column if it is not part of the data."
            )
        values.append(value)
    return values


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 30 else text[:27] + "...")
