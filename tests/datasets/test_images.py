"""A file of images reads the same however it was saved, and a bad one says where and why."""

import gzip

import numpy as np
import pytest
import torch

from mplearn import UsageError
from mplearn.datasets import load_digits, read_images, tables

DIGITS = load_digits()
PIXELS, LABELS = DIGITS.pixels[:30], DIGITS.targets[:30].tolist()
ROWS = [[*(f"{p:g}" for p in row), str(label)] for row, label in zip(PIXELS.tolist(), LABELS)]
BYTES = [[*(str(round(240 * float(p))) for p in row[:-1]), row[-1]] for row in ROWS]
NAMES = [*(f"pixel{i}" for i in range(64)), "label"]
ONE_HOT = [f"label_{digit}" for digit in range(10)]
HOT_ROWS = [[*row[:-1], *(int(digit == int(row[-1])) for digit in range(10))] for row in ROWS]
NOISE = np.random.default_rng(0).integers(0, 256, (30, 64)).tolist()  # no corner is background


def text(rows=ROWS, separator=",", cell="{}", end="\n"):
    return "".join(separator.join(map(cell.format, row)) + end for row in rows)


def label_first(rows):
    return [[row[-1], *row[:-1]] for row in rows]


def indexed(rows, start=0):
    return [[str(start + i), *row] for i, row in enumerate(rows)]


def with_fold(label_name):
    return text([[*NAMES[:-1], label_name, "fold"], *([*row, i % 5] for i, row in enumerate(ROWS))])


def changed(line, column, value, rows=ROWS):
    rows = [list(row) for row in rows]
    rows[line - 1][column - 1] = value
    return text(rows)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "images.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_images(path, **options)

    return read


SAME = {
    "commas": text(),
    "0 to 255": text(BYTES),
    "comma and space": text(separator=", "),
    "semicolons": text(separator=";"),
    "tabs": text(separator="\t"),
    "aligned": text(separator=" ", cell="{:>9}"),
    "decimal commas": text(separator=";").replace(".", ","),
    "decimal commas and tabs": text(separator="\t").replace(".", ","),
    "decimal commas and spaces": text(separator=" ").replace(".", ","),
    "quoted decimal commas": text(cell='"{}"').replace(".", ","),
    "single quotes": text(cell="'{}'"),
    "whole rows quoted": "".join(f'"{line}"\n' for line in text().splitlines()),
    "scientific": text([map(float, row) for row in ROWS], " ", "{:.6e}"),
    "full-width digits": text().replace("1", "１"),
    "labels as 7.0": text(end=".0\n"),
    "trailing separators": text(end=",,\n"),
    "empty first column": text([["", *row] for row in [NAMES, *ROWS]]),
    "windows": text(end="\r\n") + "\x1a",
    "old mac": text(end="\r"),
    "blank lines": "\n" + text(end="\n \n,,,\n"),
    "no last line end": text().rstrip(),
    "pasted": f"```csv\n{text()}```\n",
    "header": text([NAMES, *ROWS]),
    "header like 1x1": text([[*(f"{i // 8}x{i % 8}" for i in range(64)), "label"], *ROWS]),
    "class_id last": text([[*NAMES[:-1], "class_id"], *ROWS]),
    "pixels named digit_0": text([[*(f"digit_{i}" for i in range(64)), "label"], *ROWS]),
    "label of any name": text([[*NAMES[:-1], "outcome"], *ROWS]),
    "pandas header": text([range(65), *ROWS]),
    "pandas index": text([["", *range(64), "label"], *indexed(ROWS)]),
    "label first by its header": text(label_first([NAMES, *ROWS])),
    "label first by a comment": "# " + text(label_first([NAMES, *ROWS])),
    "titles": "sep=;\nDigits, saved in 2024\n\n" + text([NAMES, *ROWS], ";"),
    "comments": "# 8 8\n" + text(ROWS[:9], end=" # fine\n") + "% more\n" + text(ROWS[9:]),
    "joined files": "\ufeff" + text([NAMES, *ROWS[:9]]) + "\ufeff" + text([NAMES, *ROWS[9:]]),
    "latin-1 title": ("Données\n" + text()).encode("latin-1"),
    **{name: text().encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    "gzip": gzip.compress(text().encode("utf-16"), mtime=0),
}


@pytest.mark.parametrize("form", SAME)
def test_every_usual_form_reads_the_same(read, form):
    images = read(SAME[form])
    torch.testing.assert_close(images.pixels, PIXELS)
    assert images.targets.tolist() == LABELS


BAD = {
    "word": (changed(7, 3, "x"), "line 7, column 3: 'x' is not"),
    "missing": (changed(7, 3, ""), "line 7, column 3: the value is missing"),
    "nan": (changed(30, 3, "nan"), "line 30, column 3: 'nan'"),
    "overflow": (changed(2, 3, "1e99"), "line 2, column 3: '1e99'"),
    "lines are counted as in an editor": ("# a\n\n" + changed(2, 1, "?"), "line 4, column 1"),
    "damaged first row": (changed(1, 1, "O"), "line 1, column 1: 'O'"),
    "first row with no label": (changed(1, 65, "label"), "line 1, column 65: 'label'"),
    "first row all missing": (text([["NaN"] * 65, *ROWS]), "line 1, column 1: 'NaN'"),
    "first row with units": (text(ROWS[:1], cell="{}px") + text(), "line 1, column 1: '0px'"),
    "first row cut short": (text([ROWS[0][:9], *ROWS]), "line 1, .* has 9 values where .* 65"),
    "first row spaced": (text(ROWS[:1], " ") + text(), "line 1, .* has 1 value"),
    "error cell is no comment": (changed(5, 1, "#N/A"), "line 5, column 1: '#N/A'"),
    "narrow cell is no comment": (changed(1, 1, "####"), "line 1, column 1: '####'"),
    "long row": (changed(4, 2, "0,0"), "line 4, .* has 66 values"),
    "footer": (text() + "30 rows\n", "line 31, '30 rows'"),
    "fractional label": (changed(3, 65, "2.5"), "line 3, column 65: the label is 2.5"),
    "bright pixel": (changed(3, 9, "256", BYTES), "line 3, column 9: the pixel is 256"),
    "negative pixel": (changed(3, 9, "-1"), "line 3, column 9: the pixel is -1"),
    "two scales": (changed(3, 9, "25"), "line 3, column 9: the pixel is 25,.* one scale"),
    "label first": (text(label_first(BYTES)), "--label first"),
    "label first, 0 to 1": (text(label_first(ROWS)), "--label first"),
    "label first, black and white": ("7,0,1,1,0\n2,1,0,0,1\n5,1,1,0,1\n", "--label first"),
    "index": (text(indexed(BYTES)), "looks like an index"),
    "index in a short file": (text(indexed(ROWS[:5], 1)), "looks like an index"),
    "column after the label": (text([[*NAMES, "fold"], *([*r, "1"] for r in ROWS)]), "column 65"),
    "one-hot header": (text([[*NAMES[:-1], *ONE_HOT], *HOT_ROWS]), "column 65 'label_0'"),
    "one-hot by class": (text([[*NAMES[:-1], *"abcdefghij"], *HOT_ROWS]), "ends with 'i' and 'j'"),
    "one-hot with no header": (text(HOT_ROWS), "last 10 columns.* one-hot"),
    "class_id, then fold": (with_fold("class_id"), "column 65 'class_id'"),
    "TrueLabel, then fold": (with_fold("TrueLabel"), "column 65 'TrueLabel'"),
    "any name, then fold": (with_fold("outcome"), "ends with 'outcome' and 'fold'"),
    "blank labels": (text([*row, ""] for row in NOISE), "labels seem to be blank"),
    "blank labels, not square": (text([*row[:54], ""] for row in NOISE), "labels seem to be blank"),
    "blank labels first": (text(["", *row] for row in NOISE), "labels seem to be blank"),
    "blank under a header": (text([NAMES, *([*row, ""] for row in NOISE)]), "seem to be blank"),
    "some blank labels": (changed(4, 65, ""), "line 4, .* has 64 values"),
    "no label": (text(row[:-1] for row in BYTES), "8×8 pixels with no label"),
    "one class": (text([ROWS[3]] * 4), "every label .* is 3"),
    "numbers that may be a header": ("0,1,2,3,4\n9,0,0,7,1\n", "line 1, .* could be column"),
    "empty": ("", "has no rows"),
    "header only": (text([NAMES]), "has no rows"),
    "workbook": (b"PK\x03\x04rest", "save it as CSV"),
    "binary": (b"\0\0\x08\x03\0\0\xea\x60" + bytes(600), "not a text file"),
    "cut gzip": (gzip.compress(text().encode(), mtime=0)[:-20], "damaged or cut short"),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_file_is_explained_in_one_line(read, fault):
    content, pattern = BAD[fault]
    with pytest.raises(UsageError, match=rf"images\.txt: .*{pattern}") as failure:
        read(content)
    assert "\n" not in str(failure.value)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    for path in tmp_path / "absent.csv", tmp_path:
        with pytest.raises(UsageError, match="cannot be read"):
            read_images(path)


@pytest.mark.parametrize("limit", ["MAX_NUMBERS", "MAX_CHARACTERS", "MAX_LINE"])
def test_size_limits_are_enforced(read, monkeypatch, limit):
    monkeypatch.setattr(tables, limit, 100)
    with pytest.raises(UsageError, match="over the limit of 100 "):
        read(text())


def test_whatever_is_skipped_is_noted(read):
    assert read(text()).notes == ()
    assert read(
        "# mine\n" + text([["id", *label_first([NAMES])[0]], *indexed(label_first(ROWS))])
    ).notes == (
        "took line 2 for a header or title",
        "skipped 1 comment line",
        "left out column 1, which the header shows to be an index",
        "took the labels from column 2, as the header says",
    )


def test_the_label_column_can_be_given(read):
    assert read(text(label_first(BYTES)), label="first").targets.tolist() == LABELS
    assert len(read(text(label_first(BYTES)), label="last").labels) < 10
    with pytest.raises(UsageError, match="calls column 65 'label'"):
        read(text([NAMES, *ROWS]), label="first")


def test_a_spare_separator_is_not_taken_for_blank_labels(read):
    rows = [[*row[:54], label, ""] for row, label in zip(NOISE, LABELS)]
    assert read(text(rows)).targets.tolist() == LABELS


def test_the_encoding_can_be_given(read):
    assert read(text().encode("cp500"), encoding="cp500").targets.tolist() == LABELS
    with pytest.raises(UsageError, match="'klingon' is not a text encoding"):
        read(text(), encoding="klingon")


def test_labels_may_be_any_whole_numbers(read):
    images = read("0,255,9,0,40\n255,0,0,9,-1\n3,0,0,9,7\n")
    assert images.labels == (-1, 7, 40)
    assert images.targets.tolist() == [2, 0, 1]


def test_many_large_images_keep_their_order(tmp_path):
    generator = np.random.default_rng(0)
    pixels, labels = generator.integers(0, 256, (600, 784)), generator.integers(0, 10, 600)
    np.savetxt(tmp_path / "large.txt.gz", np.c_[pixels, labels], fmt="%d")
    images = read_images(tmp_path / "large.txt.gz")
    torch.testing.assert_close(images.pixels, torch.tensor(pixels / 255).float())
    assert images.targets.tolist() == labels.tolist()


def test_a_sorted_file_holds_out_some_of_every_class(read):
    images = read(text(sorted(ROWS * 2, key=lambda row: row[-1])))
    training, held_out = images.split(seed=1)
    assert sorted(held_out.targets.tolist()) == list(range(10))
    assert training.targets.tolist() != sorted(training.targets.tolist())


def test_a_tiny_file_holds_nothing_out(read):
    assert [len(part) for part in read(text(ROWS[:2])).split()] == [2, 0]


def test_a_split_depends_only_on_its_seed_and_loses_nothing():
    training, held_out = DIGITS.split(seed=3)
    assert training.pixels.equal(DIGITS.split(seed=3)[0].pixels)
    assert not training.pixels.equal(DIGITS.split(seed=4)[0].pixels)
    rejoined = torch.cat([training.pixels, held_out.pixels])
    assert sorted(rejoined.tolist()) == sorted(DIGITS.pixels.tolist())
