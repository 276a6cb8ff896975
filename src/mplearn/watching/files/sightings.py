"""What a rank tells of its files, and of the messages that may order its use of them."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from mplearn.tracing.locations import Location
from mplearn.tracing.watches import Sighting

Action = Literal[
    "read",
    "collect",  # lists a folder, and reads the files whose names differ only in their numbers
    "delete",
    "move",  # renames it to something else
    "replace",  # renames something else to it, which is atomic
    "append",
    "write",
    "touch",  # creates it, and leaves what is in it alone
    "mkdir",
    "makedirs",  # the folders above it too
    "find",  # sees that a folder exists
]


@dataclass(frozen=True)
class FileAccess(Sighting):
    action: Action
    path: str
    location: Location
    node: int
    exists: bool  # just before
    is_folder: bool = False
    is_chosen: bool = True  # the program names the path. Otherwise it is an installed package's
    may_fail: bool = False  # `exist_ok=True`, `missing_ok=True`, or a `try` around it
    has_looked: bool = False  # the rank has asked whether it exists, as one does for a cache
    is_continued: bool = False  # more data for a file that is open already
    is_intent: bool = False  # only the test of `if not exists(path): mkdir(path)` has run


@dataclass(frozen=True)
class CallWaited(Sighting):
    index: int
    can_wait = True


@dataclass(frozen=True)
class Signalled(Sighting):
    key: Hashable


@dataclass(frozen=True)
class Observed(Sighting):
    key: Hashable  # a path, if the rank polls for it


@dataclass(frozen=True)
class Locked(Sighting):
    path: str | None  # the locked file, if the rank has opened it with `open`
