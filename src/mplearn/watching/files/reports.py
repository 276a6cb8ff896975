"""Put a race on a file into words."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from mplearn.tracing.hazards import Hazard
from mplearn.watching.files.sightings import FileAccess

# A race is shown at the access that comes first here, whichever of the two really came first.
_VERBS = {
    "read": "reads",
    "collect": "lists the folder, and reads the files that are named like",
    "delete": "deletes",
    "move": "renames",
    "replace": "renames a file to",
    "append": "appends to",
    "write": "writes",
    "touch": "creates",
    "mkdir": "creates the folder",
    "makedirs": "creates the folder",
}
_BARRIER = "Call `dist.barrier()` on every rank between the two."


class Race(NamedTuple):
    access: FileAccess
    other: FileAccess
    needs_folder: bool = False  # `other` creates the folder that `access` writes into

    @classmethod
    def of(cls, *pair: FileAccess) -> Race:
        first, second = sorted(
            pair, key=lambda each: (list(_VERBS).index(each.action), each.location, each.rank)
        )
        return cls(first, second)

    def ranks(self) -> tuple[int, int]:
        return self.access.rank, self.other.rank


def as_hazard(races: list[Race]) -> Hazard:
    """For the races at one line."""
    race = min(races, key=lambda race: (race.access.node != race.other.node, race.ranks()))
    access, other, _ = race
    ranks = {each.access.rank for each in races}
    ranks |= {each.other.rank for each in races if each.other.location == access.location}
    if (access.action, access.path) == (other.action, other.path):
        verb = re.sub(r"s\b", "", _VERBS[access.action], count=1)
        message = f"Ranks {access.rank} and {other.rank} both {verb} {_short(access.path)}"
    else:
        its = "it" if other.path == access.path else _short(other.path)
        message = (
            f"Rank {access.rank} {_VERBS[access.action]} {_short(access.path)}, "
            f"rank {other.rank} {_VERBS[other.action]} {its}"
        )
    message += ", and no message orders the two."
    if other.location != access.location:
        message += f"\n  rank {other.rank}  {other.location.with_source()}"
    if access.node != other.node:
        message += (
            "\nThese ranks are on different nodes, so this assumes a shared file system. If each "
            "node has this path on its own disk, pass `--ignore file_race`."
        )
    outcome, fix = _advice(race)
    fails_on = f"gloo and NCCL, now and then: {outcome}"
    return Hazard("file_race", tuple(sorted(ranks)), access.location, message, fails_on, fix)


def _advice(race: Race) -> tuple[str, str]:
    """What can happen, and the fix."""
    access, other, needs_folder = race
    if needs_folder:
        return "the folder may not exist yet", (
            "Call `os.makedirs(folder, exist_ok=True)` on every rank that writes, or call "
            "`dist.barrier()` on every rank after the folder is created."
        )
    if access.action in ("mkdir", "makedirs"):
        return "the later rank raises FileExistsError", (
            "Use `os.makedirs(folder, exist_ok=True)`. It is not enough to test first whether the "
            "folder exists, since two ranks can both find that it does not."
        )
    if access.action in ("delete", "move") and other.action in ("delete", "move"):
        return "the later rank raises FileNotFoundError", "Let only global rank 0 do it."
    if access.action in ("delete", "move") or other.action in ("delete", "move"):
        return "a file may be gone while a rank still needs it", _BARRIER
    if access.action in ("read", "collect"):
        return "the file may be missing, old or only partly written", (
            f"{_BARRIER} The writer must close the file before that barrier."
        )
    fix = "Let only global rank 0 write it, or put the rank in the file's name."
    if access.node != other.node:
        fix += " LOCAL_RANK is 0 once on every node, so test `dist.get_rank()`."
    if access.action != other.action or access.location != other.location:
        fix += " If both must write, call `dist.barrier()` on every rank between the two."
    return "the file may hold a mixture, or lose what one rank wrote", fix


def _short(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
