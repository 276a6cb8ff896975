"""What a rank remembers of its files."""

import weakref
from collections import OrderedDict
from typing import Any

from mplearn.tracing.watches import Witness

_REMEMBERED_PATHS = 256


class RankFiles:
    def __init__(self) -> None:
        self.open: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self.looked_for: OrderedDict[str, None] = OrderedDict()
        self.listed: set[str] = set()  # the folders, since its last call
        self.writing: str | None = (
            None  # until the rank sends something, more of it needs no sighting
        )

    def look_for(self, path: str) -> None:
        self.looked_for[path] = None
        self.looked_for.move_to_end(path)
        if len(self.looked_for) > _REMEMBERED_PATHS:
            self.looked_for.popitem(last=False)


_files: weakref.WeakKeyDictionary[Witness, RankFiles] = weakref.WeakKeyDictionary()


def files_of(rank: Witness) -> RankFiles:
    return _files.get(rank) or _files.setdefault(rank, RankFiles())
