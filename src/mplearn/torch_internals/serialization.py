"""Keep each storage's device beside a saved object, where plain torch does not look for it."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Callable
from typing import Any

_RECORD = "mplearn_devices"  # one more record in the zip file of `torch.save`
_TRAILER = b"\0mplearn device "  # after the bytes of a pickled storage

Restore = Callable[[Any, str], Any]  # as `map_location` is: it takes a storage and its device


class _NotingWriter:
    def __init__(self, writer: Any, device_of: Callable[[Any], str | None]) -> None:
        self._writer, self._device_of = writer, device_of
        self.devices: dict[str, str] = {}

    def write_record(self, name: str, data: Any, size: int) -> None:
        if device := self._device_of(data):
            self.devices[name] = device
        self._writer.write_record(name, data, size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)


def save_with_devices(
    real: Any, device_of: Callable[[Any], str | None], obj: Any, writer: Any, *args: Any
) -> None:
    """In place of `torch.serialization._save`."""
    noting = _NotingWriter(writer, device_of)
    real(obj, noting, *args)
    if noting.devices:
        text = json.dumps(noting.devices)
        writer.write_record(_RECORD, text, len(text))


def pickled_with_device(real: Any, storage: Any, device_of: Callable[[Any], str | None]) -> Any:
    """In place of `TypedStorage.__reduce__`."""
    load, (data,) = real(storage)
    device = device_of(storage._untyped_storage)
    return load, (data + _TRAILER + device.encode() if device else data,)


class Restoring(str):
    """The `map_location` "cpu", with a function that gets each storage and its saved device.

    That is None if the file says "cpu" and no simulated rank has noted more.
    """

    def __new__(cls, file: Any, restore: Callable[[Any, str | None], Any]) -> Restoring:
        return super().__new__(cls, "cpu")

    def __init__(self, file: Any, restore: Callable[[Any, str | None], Any]) -> None:
        self._restore, self._noted = restore, dict[str, str]()
        end = file.getvalue()[-64:] if type(file) is io.BytesIO else b""
        self._pickled = end.partition(_TRAILER)[2].decode() or None

    def __call__(self, storage: Any, tag: str) -> Any:
        loader = sys._getframe(1).f_locals  # torch passes on neither the file nor the key
        reader = loader.get("zip_file")
        if reader and not self._noted and reader.has_record(_RECORD):
            self._noted = json.loads(reader.get_record(_RECORD))
        noted = self._noted.get(loader.get("name", "")) if reader else self._pickled
        return self._restore(storage, noted if tag == "cpu" else tag)


def restorer(real: Any, map_location: Any) -> Restore:
    """In place of `torch.serialization._get_restore_location`."""
    return map_location if isinstance(map_location, Restoring) else real(map_location)
