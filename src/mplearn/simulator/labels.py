"""The label on a tensor's memory, which says on which device the program has put it."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any

from mplearn.torch_internals.function_modes import storage_of
from mplearn.tracing.locations import Location, own_lines, walk


@dataclass(frozen=True)
class Label:
    gpu: int | None  # None is the host's memory
    made_at: Location | None = field(default=None, compare=False)
    owner: object = field(default=None, compare=False)  # the token of the rank whose GPU it is

    def __str__(self) -> str:
        return "the CPU" if self.gpu is None else f"cuda:{self.gpu}"

    def origin(self) -> str:
        return f"\nIt got there at:\n  {self.made_at.with_source()}" if self.made_at else ""


ON_HOST = Label(None)


def label_of(tensor: Any) -> Label | None:
    return getattr(storage_of(tensor), "mplearn_label", None)


def set_label(tensor: Any, label: Label | None) -> None:
    """Label memory that has no label yet."""
    storage = storage_of(tensor)
    is_new = storage is not None and getattr(storage, "mplearn_label", None) is None
    if label and is_new and not tensor.is_meta:
        storage.mplearn_label = label


def here() -> Location | None:
    return next(iter(own_lines(walk(sys._getframe(1)))), None)
