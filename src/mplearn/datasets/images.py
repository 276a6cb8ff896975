"""Small labelled images: scikit-learn's digits, or a text file of your own."""

from __future__ import annotations

import dataclasses
import math
import os
import re
import statistics
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mplearn.datasets.decoding import open_bytes
from mplearn.datasets.tables import Table, read_table
from mplearn.errors import UsageError

MAX_CLASSES = 1000
MAX_LABEL = 1_000_000  # well inside what float32 holds exactly

_LABEL_NAMES = {"label", "labels", "class", "target", "digit", "category", "y"}
# The same words within a name, as in "class_id", "TrueLabel" and "label_0".
_LABEL_WORD = re.compile(r"^y$|(?<![a-z])(label|class|target|digit|category)(e?s|id)?(?![a-z])")
_INDEX_NAMES = {"", "#", "index", "idx", "id", "row", "unnamed: 0"}
_ONE_LABEL = "Keep only the pixels and one column of class numbers, and put that last."
_INSIST = "If the labels really are last, say so with --label last."


@dataclass(frozen=True)
class Images:
    pixels: Tensor  # [images, pixels], float32, from 0 to 1
    targets: Tensor  # [images]: each image's class, as a position in `labels`
    labels: tuple[int, ...]  # what the source calls each class
    notes: tuple[str, ...] = ()  # what was skipped or decided in reading them

    def __len__(self) -> int:
        return len(self.targets)

    def split(self, seed: int = 0) -> tuple[Images, Images]:
        """Images to train on, and a fifth of each class (rounded down) held out. Both shuffled."""
        generator = torch.Generator().manual_seed(seed)
        held_out = torch.zeros(len(self), dtype=torch.bool)
        for target in range(len(self.labels)):
            members = (self.targets == target).nonzero().flatten()
            chosen = torch.randperm(len(members), generator=generator)[: len(members) // 5]
            held_out[members[chosen]] = True
        order = torch.randperm(len(self), generator=generator)
        return self._select(order[~held_out[order]]), self._select(order[held_out[order]])

    def _select(self, rows: Tensor) -> Images:
        return dataclasses.replace(self, pixels=self.pixels[rows], targets=self.targets[rows])


def load_digits() -> Images:
    """The 1,797 handwritten digits of 8×8 pixels that come with scikit-learn."""
    from sklearn import datasets  # slow to import, and only needed here

    pixels, labels = datasets.load_digits(return_X_y=True)
    return _images(pixels.astype(np.float32), labels, [])


def read_images(
    path: str | os.PathLike[str], label: str | None = None, encoding: str | None = None
) -> Images:
    """Read a text file with one image on a line: pixels from 0 to 255 or 0 to 1, then its label.

    Pixels are divided by the brightest in the file. Labels are any whole numbers. `label` is
    "first" or "last" to say which column has them. By default it is the last, unless the header
    names the first; a file whose numbers alone suggest otherwise is refused. `encoding` is a
    codec's name, such as "utf-16", for a file whose encoding is not found by itself.

    Raises `UsageError`, in one line that names the file, the line and the fix.
    """
    if label not in (None, "first", "last"):
        raise UsageError(f"label must be 'first', 'last' or None, not {label!r}.")
    with open_bytes(path) as stream:
        return _from_table(read_table(stream, encoding), label)


def _from_table(table: Table, label: str | None) -> Images:
    values, notes = table.values, list(table.notes)
    names = [name.lower() for name in table.names]
    columns = list(range(values.shape[1]))
    if names and names[0] in _INDEX_NAMES and len(columns) > 2:
        notes.append("left out column 1, which the header shows to be an index")
        columns.pop(0)
    named = _named_as_labels(table.names, columns) if names else []
    first = label == "first" or (label is None and named == columns[:1])
    label_column = columns[0 if first else -1]
    if stray := [column for column in named if column != label_column]:
        raise UsageError(
            f"the header calls column {stray[0] + 1} {table.names[stray[0]]!r}, but the labels "
            f"would come from column {label_column + 1}. {_ONE_LABEL}"
        )
    if first and label is None:
        notes.append(f"took the labels from column {label_column + 1}, as the header says")
    if label_column != 0 and columns[0] == 0:
        _refuse_index(values)
    if label is None and not named:
        _refuse_misplaced_labels(values[:, columns[0] :])
        _refuse_extra_columns(table.names)
        _refuse_one_hot(values)
        _refuse_blank_labels(table)

    columns.remove(label_column)
    labels, pixels = values[:, label_column], values.take(columns, axis=1)
    _check_labels(labels, table.lines, label_column)
    _check_pixels(pixels, table.lines, columns)
    return _images(pixels, labels, notes)


def _named_as_labels(names: list[str], columns: list[int]) -> list[int]:
    exactly = [column for column in columns if names[column].lower() in _LABEL_NAMES]
    loosely = [column for column in columns if _has_label_word(names[column])]
    return exactly if 2 * len(loosely) > len(columns) else loosely  # "digit_63" may be a pixel


def _has_label_word(name: str) -> bool:
    return bool(_LABEL_WORD.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def _images(pixels: np.ndarray, labels: np.ndarray, notes: list[str]) -> Images:
    classes, targets = np.unique(labels, return_inverse=True)
    pixels /= pixels.max()
    return Images(
        torch.from_numpy(pixels), torch.from_numpy(targets), tuple(map(int, classes)), tuple(notes)
    )


def _refuse_index(values: np.ndarray) -> None:
    first, (rows, width) = values[:, 0], values.shape
    if rows < 3 or not _whole(first) or len(np.unique(first)) < rows:
        return
    # A few pixels can all differ by chance, so a short file needs two more signs.
    one_too_many = _square(width - 2) and not _square(width - 1)
    counts_up = bool((np.diff(first) == 1).all())
    if rows >= 100 or (counts_up + one_too_many + (rows >= 20)) >= 2:
        raise UsageError(
            f"column 1 ({_preview(first)}) looks like an index, not a pixel. Save the file without "
            "it (index=False in pandas), or name it 'index' in a header."
        )


def _refuse_misplaced_labels(values: np.ndarray) -> None:
    first, second, last = values[:, 0], values[:, 1], values[:, -1]
    classes = len(np.unique(first))

    def like_pixels(column: np.ndarray) -> bool:
        many_shades = np.ptp(column) > 2 * np.ptp(first) and len(np.unique(column)) > classes
        return not _whole(column) or _is_background(column) or bool(many_shades)

    like_labels = (
        _whole(first) and not _is_background(first) and np.ptp(first) < max(10, 2 * classes)
    )
    too_bright = first.max() > 2 * values[:, 1:].max()  # for black and white images
    if like_labels and (too_bright or (like_pixels(second) and like_pixels(last))):
        raise UsageError(
            f"the first column ({_preview(first)}) looks like the labels, and the last "
            f"({_preview(last)}) like a pixel. Say which has them: --label first or --label last."
        )
    if _square(width := values.shape[1]) and width >= 16 and (last == 0).mean() > 0.8:
        side = math.isqrt(width)
        raise UsageError(
            f"the rows look like {side}×{side} pixels with no label: the last column is mostly 0. "
            f"Add each image's label at the end of its row. {_INSIST}"
        )


def _refuse_extra_columns(names: list[str]) -> None:
    """If the pixels' names differ only in their numbers, at most one other name may follow."""
    stems = [re.sub(r"\d+", "", name) for name in names]
    pixel = statistics.mode(stems) if stems else None
    if pixel is not None and 2 * stems.count(pixel) > len(stems) and pixel not in stems[-2:]:
        raise UsageError(
            f"the header ends with {names[-2]!r} and {names[-1]!r}, and neither is named like the "
            f"pixels. {_ONE_LABEL} {_INSIST}"
        )


def _refuse_one_hot(values: np.ndarray) -> None:
    ones = np.zeros(len(values))
    for classes, column in enumerate(values.T[::-1], 1):
        ones += column
        if ones.max() > 1 or column.min() < 0 or not _whole(column):
            return
        if ones.min() == 1 and classes > 1 and len(values) >= 10:  # fewer rows could be chance
            raise UsageError(
                f"each row has one 1 in its last {classes} columns, so they look like one-hot "
                f"labels. {_ONE_LABEL} {_INSIST}"
            )


def _refuse_blank_labels(table: Table) -> None:
    """An empty column is usually a spare separator. It is not if the row's last number is a pixel."""
    if not table.empty_columns:
        return
    last, others = table.values[:, -1], table.values[:, :-1]
    is_named = any(map(_has_label_word, table.empty_columns))
    same_range = others.max() / 2 < last.max() <= others.max() and _whole(others.ravel())
    fills_a_square = _square(width := table.values.shape[1]) and width >= 64
    like_a_pixel = fills_a_square or same_range or _is_background(last)
    if is_named or (like_a_pixel and not _square(width - 1)):
        raise UsageError(
            f"one column is empty, and the last numbers ({_preview(last)}) look like pixels, so the "
            f"labels seem to be blank. Write each image's class at the end of its row. {_INSIST}"
        )


def _check_labels(labels: np.ndarray, lines: list[int], column: int) -> None:
    if (bad := np.flatnonzero((labels != labels.round()) | (abs(labels) > MAX_LABEL))).size:
        raise UsageError(
            f"line {lines[bad[0]]}, column {column + 1}: the label is {labels[bad[0]]!s}. Write the "
            f"image's class there, as a whole number of at most {MAX_LABEL:,}."
        )
    classes = len(np.unique(labels))
    if classes == 1:
        raise UsageError(
            f"every label (column {column + 1}) is {labels[0]:g}, so there is nothing to learn. "
            "Give images of two classes or more, each with its label last."
        )
    if classes > MAX_CLASSES:
        raise UsageError(
            f"column {column + 1} has {classes:,} different labels, and the limit is "
            f"{MAX_CLASSES:,}. Check that it holds each image's class."
        )


def _check_pixels(pixels: np.ndarray, lines: list[int], columns: list[int]) -> None:
    def place(row: int, column: int) -> str:
        value = str(pixels[row, column]).removesuffix(".0")
        return f"line {lines[row]}, column {columns[column] + 1}: the pixel is {value}"

    darkest, brightest = pixels.min(axis=1), pixels.max(axis=1)
    if (bad := np.flatnonzero((darkest < 0) | (brightest > 255))).size:
        row = int(bad[0])
        column = int(pixels[row].argmin() if darkest[row] < 0 else pixels[row].argmax())
        raise UsageError(f"{place(row, column)}. Write pixels from 0 to 255, or from 0 to 1.")
    if not brightest.any():
        raise UsageError("every pixel is 0, so there is nothing to learn. Check how it was saved.")

    # One stray 25 among pixels from 0 to 1 would darken every other image.
    bright, dim = np.flatnonzero(brightest >= 2), np.flatnonzero(brightest <= 1)
    if bright.size and (scaled := [int(row) for row in dim if not _whole(pixels[row])]):
        row, others = (int(bright[0]), "1") if len(bright) <= len(scaled) else (scaled[0], "255")
        raise UsageError(
            f"{place(row, int(pixels[row].argmax()))}, the row's brightest, but other rows run from 0 "
            f"to {others}. Use one scale for the whole file."
        )


def _is_background(column: np.ndarray) -> bool:
    return bool(np.unique(column, return_counts=True)[1].max() > 0.8 * len(column))


def _whole(column: np.ndarray) -> bool:
    return bool((column == column.round()).all())


def _square(number: int) -> bool:
    return math.isqrt(number) ** 2 == number


def _preview(column: np.ndarray) -> str:
    return ", ".join(f"{value:g}" for value in column[:3]) + ", ..."
