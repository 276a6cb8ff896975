"""Read a table of numbers: `csv` splits the lines, and NumPy reads the numbers.

What is left to decide here is which lines are rows, and how to explain a bad one.
"""

import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mplearn.datasets.decoding import find_encoding
from mplearn.errors import UsageError
from mplearn.wording import count

MAX_NUMBERS = 100_000_000  # 400 MB in memory, or about 127,000 images of 28×28
MAX_CHARACTERS = 3_000_000_000  # room for that many at full precision
MAX_LINE = 10_000_000

_DELIMITERS = ",;\t| "  # a space stands for any run of white space
_SAMPLE_BYTES, _SAMPLE_LINES = 2**16, 100
_NUMBER = re.compile(r"[+−-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+−-]?\d+)?")
_MISSING = re.compile(r"[+-]?(nan|inf)|n/?a|null|none|\?|-|#.*", re.IGNORECASE)
_BLANK = re.compile(r"""[\s,;|"']*|```[a-z]*\s*""")  # or the fence round a pasted table
# A spreadsheet's #N/A, #REF! or #### in the first cell is a damaged row, not a comment.
_COMMENT = re.compile(r"""\s*"?(?!#(N/A|[A-Z/0]+[!?]|#*)"?[,;\t|]|#(N/A|[A-Z/0]+[!?]) )(#|%|//)""")
_END_COMMENT = re.compile(r"\s#\s.*")


class Table(NamedTuple):
    values: np.ndarray  # [rows, columns], float32
    lines: list[int]  # each row's line number in the file
    names: list[str]  # one for each column, or none
    empty_columns: list[str]  # those beside the table, by their names, which may be ""
    notes: list[str]  # what was left out


class _Line(NamedTuple):
    number: int
    text: str

    def __str__(self) -> str:
        return f"line {self.number}, {_quoted(self.text)}"


class _Dialect(NamedTuple):
    delimiter: str
    indent: int  # empty columns to the left of the table
    width: int

    def cells(self, text: str) -> list[str]:
        cells = _trimmed(_split(text, self.delimiter))
        return cells if any(cells[: self.indent]) else cells[self.indent :]


def read_table(stream: Any, encoding: str | None = None) -> Table:
    """Every line must be a row of numbers, a comment, blank, or text above the first row."""
    stream = io.BufferedReader(stream, _SAMPLE_BYTES)  # a large file is never held whole
    encoding = find_encoding(stream.peek(), encoding, save_as="CSV, with one row on each line")
    # Numbers read alike in every 8-bit encoding, and a bad byte among them is still no number.
    with io.TextIOWrapper(stream, encoding or "utf-8", "replace") as file:
        return _read(file)


def _read(file: io.TextIOWrapper) -> Table:
    comments: list[_Line] = []
    lines = _data_lines(file, comments)
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    dialect = _find_dialect(sample)
    above = list(itertools.takewhile(lambda line: _is_heading(line, dialect), sample))
    if len(above) == len(sample):
        raise UsageError("has a header and no rows. Write one row of numbers on each line.")
    first, headings = sample[len(above)], [line.text for line in above]
    values, numbers, repeats = [], [], 0
    for line in itertools.chain(sample[len(above) :], lines):
        if line.text in headings:
            repeats += 1
            continue
        values.append(_read_row(line, dialect))
        numbers.append(line.number)
        if len(values) > (most := MAX_NUMBERS // dialect.width):
            raise UsageError(
                f"is over the limit of {MAX_NUMBERS:,} numbers. Keep at most {most:,} rows."
            )

    # NumPy's `savetxt` writes its header as a comment.
    headings += [c.text.lstrip('#%/ "') for c in reversed(comments) if c.number < first.number]
    names = next((n for text in headings if len(n := dialect.cells(text)) == dialect.width), [])
    row, *headers = (_split(text, dialect.delimiter) for text in [first.text, *headings])
    header = next((cells for cells in headers if len(cells) == len(row)), [""] * len(row))
    notes = [f"took line {line.number} for a header or title" for line in above[:3]]
    notes += [f"and {len(above) - 3} more such lines"] * (len(above) > 3)
    notes += [f"skipped {count(repeats, 'repeated header')}"] * bool(repeats)
    notes += [f"skipped {count(len(comments), 'comment line')}"] * bool(comments)
    empty_columns = [name for name, cell in zip(header, row) if not cell]
    return Table(np.stack(values), numbers, names, empty_columns, notes)


def _data_lines(file: io.TextIOWrapper, comments: list[_Line]) -> Iterator[_Line]:
    """The lines that are neither blank nor comments. Comments go to `comments`."""
    characters = 0
    for number, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if len(text) > MAX_LINE:
            raise UsageError(
                f"line {number} is over the limit of {MAX_LINE:,} characters. Split it."
            )
        if (characters := characters + len(text)) > MAX_CHARACTERS:
            raise UsageError(f"is over the limit of {MAX_CHARACTERS:,} characters. Use fewer rows.")
        text = text.strip("\n\ufeff\x1a")  # joined files keep their marks; DOS ends with Ctrl-Z
        text = _END_COMMENT.sub("", text) if "#" in text.lstrip()[1:] else text
        if _COMMENT.match(text):
            comments.append(_Line(number, text))
        elif not _BLANK.fullmatch(text):
            yield _Line(number, text)


def _split(text: str, delimiter: str) -> list[str]:
    text = " ".join(text.split()) if delimiter == " " else text
    try:
        (cells,) = csv.reader([text], delimiter=delimiter, skipinitialspace=True)
        if len(cells) == 1 and text.startswith('"'):  # a spreadsheet had the row in one cell
            (cells,) = csv.reader(cells, delimiter=delimiter, skipinitialspace=True)
    except csv.Error:  # a cell is too long, as when this is not the delimiter
        return [text]
    return [cell.strip().strip("'") for cell in cells] if re.search(r"[\s']", text) else cells


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_dialect(sample: list[_Line]) -> _Dialect:
    """The one that most of the first rows have, so that an odd row is blamed even if it is first.

    `csv.Sniffer` would split "0,5;0,25;7" at the commas. Here the most numbers win.
    """
    if not sample:
        raise UsageError("has no rows. Write one row of numbers on each line.")
    votes = []
    for text in (line.text for line in sample if _mostly_numbers(line.text)):
        splits = {d: _trimmed(_split(text, d)) for d in _DELIMITERS if d in text or d == " "}
        delimiter = max(splits, key=lambda d: _share_of_numbers(splits[d]))
        if _share_of_numbers(cells := splits[delimiter]):
            indent = next(column for column, cell in enumerate(cells) if cell)
            votes.append(_Dialect(delimiter, indent, len(cells) - indent))
    if not votes:
        raise UsageError(
            f"has no rows of numbers: the last that was tried is {sample[-1]}. Write one row on "
            "each line, with commas, semicolons, tabs or spaces between its numbers."
        )
    return max(statistics.multimode(votes), key=lambda dialect: (-dialect.indent, dialect.width))


def _share_of_numbers(cells: list[str]) -> float:
    are_numbers = [bool(_NUMBER.fullmatch(cell)) for cell in cells if cell]
    return statistics.fmean(are_numbers) if len(are_numbers) > 1 else 0


def _mostly_numbers(text: str) -> bool:
    words = re.findall(r"""[^\s,;|"']+""", text)
    return 2 * sum(bool(_NUMBER.fullmatch(w) or _MISSING.fullmatch(w)) for w in words) > len(words)


def _is_heading(line: _Line, dialect: _Dialect) -> bool:
    """Whether a line above the first row is a header or a title, and not a damaged row."""
    cells = dialect.cells(line.text)
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    counts_up = any(numbers == [str(n + i) for i in range(len(numbers))] for n in (0, 1))
    if counts_up and len(cells) == dialect.width and len(numbers) >= max(2, dialect.width - 2):
        # pandas names columns 0, 1, 2, ... A short row could count up by chance.
        if len(numbers) == dialect.width < 10:
            raise UsageError(
                f"{line}, could be column numbers or a row. "
                "If it is a header, start it with #. If it is a row, move it down."
            )
        return True
    if _mostly_numbers(line.text):
        return False
    if len(cells) != dialect.width or not all(cells):
        return True
    # A full line of names has no number in it, and no name like "0px" twice.
    numbered = [cell for cell in cells if cell[0].isdigit()]
    return not numbers and len(set(numbered)) == len(numbered)


def _read_row(line: _Line, dialect: _Dialect) -> np.ndarray:
    cells = dialect.cells(line.text)
    if len(cells) != dialect.width:
        raise UsageError(
            f"{line}, has {count(len(cells), 'value')} where other rows have {dialect.width}. "
            "Fix the row, or start the line with # to skip it."
        )
    if (values := _as_numbers(cells)) is not None:
        return values
    column, cell = next((i, c) for i, c in enumerate(cells, 1) if not c or _as_numbers([c]) is None)
    problem = f"{_quoted(cell)} is not a usable number" if cell else "the value is missing"
    raise UsageError(
        f"line {line.number}, column {column}: {problem}. Write a number there, start the "
        "line with # to skip it, or delete the column if it is not part of the data."
    )


def _as_numbers(cells: list[str]) -> np.ndarray | None:
    text = "|".join(cells).replace(",", ".").replace("−", "-")
    if not text.isascii():  # an East Asian keyboard gives full-width digits
        text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)
    try:
        values = np.loadtxt([text], np.float32, comments=None, delimiter="|", ndmin=1)
    except ValueError:
        return None
    return values if len(values) == len(cells) and np.isfinite(values).all() else None


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 30 else text[:27] + "...")
