import gzip
import subprocess
import sys

import pytest

import mplearn
from mplearn.datasets import decoding
from mplearn.datasets.decoding import decode, read_text
from mplearn.datasets.text import default_text
from tests.support import ROOT

TEXT = "Größe – “quoted”\nand a second line\n"
RUSSIAN = "Каждый процесс хранит свою часть матрицы и складывает результаты с соседями.\n"
SAMPLES = [
    ("cp1252", TEXT),
    ("cp1252", "It’s a naïve café, and it costs £5.\n"),
    ("cp1252", "Le modèle ne tient pas sur une carte, où les élèves l’ont déjà essayé.\n"),
    ("cp1252", "El niño preguntó: ¿cuántas tarjetas necesitará mañana el equipo?\n"),
    ("cp1252", "A comunicação entre as placas não é grátis, e as operações são lentas.\n"),
    ("cp1252", "Il modello è più grande della memoria, perciò lo dividiamo in metà.\n"),
    ("cp1252", "Modellen är för stor för ett kort, så vi delar den på två.\n"),
    ("cp1250", "Każdy proces przechowuje część macierzy i wysyła wyniki sąsiadom.\n"),
    ("cp1250", "Každý proces drží svou část matice, ať je síť jakkoli přetížená.\n"),
    ("cp1250", "Při učení modelu se výpočet rozdělí mezi více karet, které si vymění data.\n"),
    ("cp1251", RUSSIAN),
    ("koi8-r", RUSSIAN),
    ("cp1253", "Κάθε διεργασία κρατά ένα μέρος του πίνακα και στέλνει τα αποτελέσματα.\n"),
    ("cp932", "それぞれのプロセスは行列の一部だけを持ち、結果を隣に送ります。\n"),
]


@pytest.mark.parametrize(
    "raw",
    [
        *(TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        TEXT.replace("\n", "\r\n").encode(),
        gzip.compress(TEXT.encode()),
    ],
    ids=range(7),
)
def test_a_text_reads_alike_however_it_was_saved(raw, tmp_path):
    (tmp_path / "text").write_bytes(raw)
    text, _, is_guess = read_text(tmp_path / "text")
    assert text == TEXT and not is_guess


@pytest.mark.parametrize("lines", [1, 100])
@pytest.mark.parametrize(("encoding", "line"), SAMPLES, ids=range(len(SAMPLES)))
def test_a_code_page_is_found_and_named(encoding, line, lines):
    text = line * lines
    assert decode(text.encode(encoding)) == (text, encoding, True)
    assert decode(text.encode(encoding), encoding) == (text, encoding, False)


def test_one_accent_in_a_long_english_text_is_windows_1252():
    english = default_text().decode("ascii", "ignore")
    text = f"{english[:99_999]} señor {english[99_999:]}"
    assert decode(text.encode("cp1252"))[:2] == (text, "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["", "é", "# coding: cp1251\né", "¤§¶×÷¬" * 9, f"{TEXT}\0{TEXT}"])
def test_unicode_is_never_taken_for_anything_else(text, encoding):
    assert decode(text.encode(encoding)).text == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_text_may_be_cut_inside_a_character(encoding):
    assert decode(f"{TEXT * 9}é".encode(encoding)[:-1]).text == f"{TEXT * 9}\ufffd"


@pytest.mark.parametrize(
    ("raw", "encoding", "phrase"),
    [
        (b"PK\x03\x04", None, "archive"),
        (b"%PDF-1.7", None, "not a text file"),
        (bytes(100), None, "not a text file"),
        (bytes(range(256)) * 9, None, "not a text file"),
        (gzip.compress(TEXT.encode())[:-9], None, "damaged"),
        (None, None, "cannot be read"),
        (b"a" * 5001, None, "over the limit"),
        (bytes(range(128, 256)), None, "could not be recognized.*--encoding"),
        (RUSSIAN.encode("cp1251"), "utf-8", "not valid UTF-8.*--encoding"),
        (b"text", "klingon", "'klingon' is not a text encoding"),
        (b"text", "hex", "'hex' is not a text encoding"),
    ],
    ids=range(11),
)
def test_what_cannot_be_read_is_refused(raw, encoding, phrase, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_BYTES", 5000)
    if raw is not None:
        (tmp_path / "text").write_bytes(raw)
    with pytest.raises(mplearn.UsageError, match=phrase):
        read_text(tmp_path / "text", encoding)


def test_reading_a_text_needs_no_torch():
    code = (
        "from mplearn.datasets import decoding, text; import sys; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "src", check=True)


def test_the_default_text_needs_no_download():
    assert len(default_text()) > 300_000
