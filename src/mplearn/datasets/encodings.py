"""Open a text file, whichever way it is encoded or compressed."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import os
import re
from typing import Any

_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),  # first: one starts as UTF-16's does
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_ARCHIVES = (b"PK\x03\x04", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


class NotText(Exception):
    def __init__(self, is_archive: bool) -> None:
        super().__init__("is an archive or a workbook" if is_archive else "is not a text file")
        self.is_archive = is_archive


def open_encoded(path: str | os.PathLike[str], files: contextlib.ExitStack) -> tuple[Any, str]:
    """The file's bytes as a stream, which `files` will close, and their encoding."""
    stream: Any = files.enter_context(open(path, "rb"))  # noqa: SIM115
    if stream.peek(2).startswith(b"\x1f\x8b"):
        stream = files.enter_context(gzip.GzipFile(fileobj=stream))
    start = stream.peek(512)[:512]
    if start.startswith(_ARCHIVES):
        raise NotText(is_archive=True)
    encoding = next((name for name, bom in _BYTE_ORDER_MARKS.items() if start.startswith(bom)), "")
    if not encoding and _has_stray_zeros(start):
        start = start.replace(b"\0", b"")
    if not encoding and b"\0" in start:  # UTF-16 without its mark: every other byte is zero
        encoding = "utf-16-be" if start[::2].count(0) > start[1::2].count(0) else "utf-16-le"
    encoding = encoding or "utf-8"
    if start.startswith(b"%PDF-") or re.search("[\0-\x07]", start.decode(encoding, "ignore")):
        raise NotText(is_archive=False)
    return stream, encoding


def _has_stray_zeros(start: bytes) -> bool:
    """A NUL in a log file does not make it UTF-16, which has many, or else is not valid UTF-8."""
    is_utf8 = "\ufffd" not in start.decode("utf-8", "replace")[:-1]  # the last may be cut short
    return is_utf8 and start.count(0) < len(start) / 32
