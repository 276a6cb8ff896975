import gzip

import pytest
import torch

import mplearn
from mplearn.datasets.text import Sequences, default_text, read_text

TEXT = "Größe – “quoted”\nand a second line\n"


@pytest.mark.parametrize(
    "raw",
    [
        *(
            TEXT.encode(name)
            for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")
        ),
        TEXT.replace("\n", "\r\n").encode(),
        gzip.compress(TEXT.encode()),
    ],
    ids=range(8),
)
def test_a_text_reads_alike_however_it_was_saved(raw, tmp_path):
    (tmp_path / "text").write_bytes(raw)
    assert read_text(tmp_path / "text") == TEXT.encode()


@pytest.mark.parametrize(
    ("raw", "phrase"),
    [
        (b"PK\x03\x04", "archive"),
        (b"%PDF-1.7", "not a text file"),
        (bytes(100), "not a text file"),
        (gzip.compress(TEXT.encode())[:-9], "damaged"),
        (b"", "The text has 0 bytes"),
        (None, "cannot be read"),
        ("吾輩は猫である。名前はまだ無い。どこで生れたか".encode("shift_jis"), "Save it as UTF-8"),
    ],
    ids=range(7),
)
def test_what_is_no_text_is_refused(raw, phrase, tmp_path):
    if raw is not None:
        (tmp_path / "text").write_bytes(raw)
    with pytest.raises(mplearn.UsageError, match=phrase):
        Sequences(read_text(tmp_path / "text"), 8, 0)


def test_a_stray_nul_does_not_make_a_text_utf_16(tmp_path):
    (tmp_path / "text").write_bytes(raw := f"{TEXT}\0{TEXT}".encode())
    assert read_text(tmp_path / "text") == raw


def test_each_epoch_has_every_sequence_once_whatever_the_batches():
    sequences = Sequences(bytes(range(42)), 4, seed=1)
    tokens, targets = sequences.batch(0, 20)
    assert targets.equal((tokens + 1) % 42)
    assert [len(epoch.unique()) for epoch in tokens.split(10)] == [40, 40]
    assert not tokens[:10].equal(tokens[10:])
    assert torch.cat([sequences.batch(0, 7)[0], sequences.batch(7, 13)[0]]).equal(tokens)


def test_the_default_text_needs_no_download():
    assert len(default_text()) > 300_000
