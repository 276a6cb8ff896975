"""Find two ranks' accesses to one file that conflict, and that no message orders."""

from __future__ import annotations

import heapq
import itertools
import os
import re
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from mplearn.tracing.events import Event
from mplearn.tracing.hazards import Hazard
from mplearn.tracing.locations import Location
from mplearn.tracing.watches import Monitor, Sighting
from mplearn.watching.files.clocks import Clock, ClockedCall, Clocks, connect
from mplearn.watching.files.reports import Race, as_hazard
from mplearn.watching.files.sightings import CallWaited, FileAccess, Locked, Observed, Signalled

_KEPT_PATHS = 2048
_KEPT_CALLS = 2048  # for each rank
_GONE, _MAKES = ("delete", "move"), ("mkdir", "makedirs")
_CREATES = ("write", "append", "touch", "replace", "mkdir")  # these need the folder above
_CLASHES = {
    "read": ("write", "append", "replace", *_GONE),
    "collect": ("write", "append", "replace"),
    "write": ("write", "append", "read", "collect", "replace", *_GONE),
    "append": ("write", "read", "collect", "replace", *_GONE),
    "replace": ("write", "append", "read", "collect", *_GONE),
    **dict.fromkeys(_GONE, ("write", "append", "read", "replace", *_GONE, *_MAKES)),
    **dict.fromkeys(_MAKES, (*_GONE, *_MAKES)),
}
_ON_EACH_NODE = re.compile(r"cache|/(dev/shm|local|nvme|raid)[^/]*/", re.IGNORECASE)


@dataclass(slots=True)
class _Path:
    latest: dict[str, dict[int, FileAccess]] = field(default_factory=dict)  # by action and rank
    # For a folder: who made it, since when each rank knows that it exists, and who came too early.
    made: FileAccess | None = None
    known: Clock = field(default_factory=dict)
    wanted: dict[int, FileAccess] = field(default_factory=dict)
    is_locked: bool = False


class FileMonitor(Monitor):
    """`backlog` is how many sightings are held back, so that late ones can be put in their place."""

    def __init__(self, world_size: int, backlog: int) -> None:
        self._clocks, self._backlog = Clocks(world_size), backlog
        self._queue: list[tuple[int, int, int, Sighting | ClockedCall]] = []
        self._arrivals = itertools.count()
        self._times = [0] * world_size  # of each rank's last sighting
        self._calls: dict[
            tuple[int, int], ClockedCall
        ] = {}  # until they are matched and waited for
        self._paths: OrderedDict[str, _Path] = OrderedDict()
        self._races: dict[tuple[Location, Location], dict[tuple[int, bool], Race]] = {}
        self._collectors: set[tuple[Location, int]] = set()
        self._last: dict[int, FileAccess] = {}  # each rank's, if it has made no call since

    def posted(self, event: Event) -> None:
        self._last.pop(event.rank, None)
        self._enqueue(event.rank, self._calls.setdefault((event.rank, event.index), ClockedCall()))

    def matched(self, events: list[Event]) -> None:
        calls = [self._calls.setdefault((e.rank, e.index), ClockedCall()) for e in events]
        connect(events, calls)
        for event, call in zip(events, calls):
            if call.is_waited:
                del self._calls[event.rank, event.index]
        while len(self._calls) > _KEPT_CALLS * len(self._times):  # their waits will never be told
            del self._calls[next(iter(self._calls))]

    def seen(self, sighting: Sighting) -> None:
        rank = sighting.rank
        if isinstance(sighting, CallWaited | FileAccess | Signalled | Observed | Locked):
            self._times[rank] = max(sighting.when, self._times[rank] + 1)
            if isinstance(sighting, CallWaited):
                call = self._calls.setdefault((rank, sighting.index), ClockedCall())
                call.is_waited = True
                if call.heard:
                    del self._calls[rank, sighting.index]
                return self._enqueue(rank, _CallEnd(rank, call))
            if isinstance(sighting, FileAccess) and sighting.action != "find":
                self._last[rank] = sighting
            self._enqueue(rank, sighting)
        return None

    def hazards(self) -> Iterator[Hazard]:
        return map(as_hazard, self._found())

    def may_explain(self, rank: int) -> bool:
        self._catch_up(0)
        if (last := self._last.get(rank)) is None:
            return False
        writers = self._path(last.path).latest.get("write", {})
        if last.action == "read":
            return not last.exists or bool(writers.keys() - {rank})
        return rank in self._path(os.path.dirname(last.path)).wanted or not last.exists

    def explain(self, rank: int) -> Iterator[Hazard]:
        last = self._last.get(rank)
        for races in self._found() if last else ():
            accesses = [access for race in races for access in (race.access, race.other)]
            if last and any(access.location == last.location for access in accesses):
                yield as_hazard(races)

    def _found(self) -> list[list[Race]]:
        self._catch_up(0)
        by_line: dict[Location, list[Race]] = {}
        for (line, _), by_rank in sorted(self._races.items()):
            # If both ranks list the folder at one line, each may pick only its own files.
            by_line.setdefault(line, []).extend(
                race
                for _, race in sorted(by_rank.items())
                if race.access.action != "collect"
                or (line, race.other.rank) not in self._collectors
            )
        return [races for races in by_line.values() if races]

    def _enqueue(self, rank: int, item: Sighting | ClockedCall) -> None:
        heapq.heappush(self._queue, (self._times[rank], next(self._arrivals), rank, item))
        self._catch_up(self._backlog)

    def _catch_up(self, backlog: int) -> None:
        clocks = self._clocks
        while len(self._queue) > backlog:
            _, _, rank, item = heapq.heappop(self._queue)
            match item:
                case ClockedCall():
                    clocks.start(rank, item)
                case _CallEnd():
                    clocks.wait(rank, item.call)
                case FileAccess():
                    self._access(item)
                case Signalled():
                    clocks.signal(rank, item.key)
                case Observed():
                    clocks.observe(rank, item.key)
                case Locked():
                    clocks.lock(rank)
                    if item.path:
                        self._exempt(item.path)

    def _access(self, access: FileAccess) -> None:
        rank, path, action = access.rank, access.path, access.action
        self._clocks.tick(rank, access.when)
        clock = self._clocks.now(rank)
        for other in self._rivals(access):
            if clock.get(other.rank, 0) < other.when and _is_a_race(access, other):
                self._note(Race.of(access, other))
        if action == "collect":
            self._collectors.add((access.location, rank))
        if action in _CREATES and not access.is_intent:
            self._needs_folder(access, clock)
        if action == "find" or (action in _MAKES and not access.is_intent):
            self._has_folder(access)
        if action in _GONE and not access.is_intent:
            for inner in self._inside(access):
                del self._paths[inner]
            self._paths[path] = _Path(self._path(path).latest)
        names = [path, _unnumbered(path)] if action in _CLASHES["collect"] else [path]
        for name in [_unnumbered(path)] if action == "collect" else names:
            latest = self._path(name).latest.setdefault(action, {})
            if not (access.is_intent and rank in latest):
                latest[rank] = access
        if action not in ("read", "collect", "find") and not access.is_intent:
            for key in (path, os.path.dirname(path)):  # for a rank that polls
                self._clocks.signal(rank, key)

    def _rivals(self, access: FileAccess) -> Iterator[FileAccess]:
        """The latest accesses that clash with this one, to its path, above it or inside it."""
        path, clashes = access.path, _CLASHES.get(access.action, ())
        if access.action == "collect":
            places = [(_unnumbered(path), clashes)]
        else:
            whole = tuple(action for action in clashes if action in (*_GONE, "replace"))
            places = [(place, clashes) for place in (path, *self._inside(access))]
            places += [(folder, whole) for folder in _folders_above(path)]
            places += [(_unnumbered(path), ("collect",))] if "collect" in clashes else []
        for place, actions in places:
            if (found := self._paths.get(place)) and not found.is_locked:
                for action in actions:
                    yield from found.latest.get(action, {}).values()

    def _inside(self, access: FileAccess) -> list[str]:
        if not (access.is_folder and access.action in _GONE):
            return []
        prefix = access.path + os.sep
        return [path for path in self._paths if path.startswith(prefix)]

    def _needs_folder(self, access: FileAccess, clock: Clock) -> None:
        folder = self._path(name := os.path.dirname(access.path))
        if any(clock.get(rank, 0) >= since for rank, since in folder.known.items()):
            return
        if folder.made:
            self._note(Race(access, folder.made, needs_folder=True))
        elif not access.exists:
            folder.wanted[access.rank] = access
            self._paths.move_to_end(name)

    def _has_folder(self, access: FileAccess) -> None:
        folder = self._path(access.path)
        if not (access.exists or folder.made):
            folder.made = access
            for early in folder.wanted.values():
                if self._clocks.now(access.rank).get(early.rank, 0) < early.when:
                    self._note(Race(early, access, needs_folder=True))
        above = _folders_above(access.path) if access.action != "mkdir" else []
        for path in (access.path, *above):
            self._path(path).known.setdefault(access.rank, access.when)

    def _note(self, race: Race) -> None:
        access, other = race.access, race.other
        if not (access.is_chosen or other.is_chosen):
            return
        if access.node != other.node and (_is_a_cache(access) or _is_a_cache(other)):
            return
        by_rank = self._races.setdefault((access.location, other.location), {})
        for key in ((access.rank, False), (other.rank, True)):  # one race for each rank and role
            by_rank[key] = min(by_rank.get(key, race), race, key=Race.ranks)

    def _exempt(self, path: str) -> None:
        """A file must be opened before it can be locked."""
        self._path(path).is_locked = True
        for by_rank in self._races.values():
            for key in [key for key, race in by_rank.items() if race.access.path == path]:
                del by_rank[key]

    def _path(self, path: str) -> _Path:
        if path in self._paths:
            self._paths.move_to_end(path)
        else:
            self._paths[path] = _Path()
            if len(self._paths) > _KEPT_PATHS:
                self._paths.popitem(last=False)
        return self._paths[path]


@dataclass(frozen=True)
class _CallEnd(Sighting):
    call: ClockedCall


def _is_a_race(one: FileAccess, other: FileAccess) -> bool:
    """For two accesses that clash and have no order: whether the order matters."""
    actions = {one.action, other.action}
    if actions <= {*_MAKES}:
        return not (one.exists and other.exists) and not (one.may_fail and other.may_fail)
    if actions <= {*_GONE}:
        return (one.exists or other.exists) and not (one.may_fail and other.may_fail)
    if (one.is_intent or other.is_intent) and actions != {"read", "write"}:
        return False
    if "delete" in actions and (one.is_continued or other.is_continued):
        return False  # an open file outlives its name
    reader = next((each for each in (one, other) if each.action == "read"), None)
    if reader is None or actions & {"write", "append"}:
        return True
    # The file is whole or missing, and the reader may be ready for both.
    return not (reader.may_fail or (reader.has_looked and "replace" in actions))


def _is_a_cache(access: FileAccess) -> bool:
    """Whether each node probably has a copy of its own, as it has of a download."""
    fills = access.has_looked and access.action in ("write", "append", "replace", *_MAKES)
    return fills or bool(_ON_EACH_NODE.search(access.path))


def _unnumbered(path: str) -> str:
    """One name for `part-0.json`, `part-1.json` and so on. It is no file's name."""
    folder, name = os.path.split(path)
    return os.path.join(folder, "\0" + re.sub(r"\d+", "#", name))


def _folders_above(path: str) -> list[str]:
    folders = []
    while path := path.rpartition(os.sep)[0]:
        folders.append(path)
    return folders
