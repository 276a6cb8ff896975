"""One rank's streams, and which of their work is known to be in order.

The CPU runs every kernel at once. So the order that a GPU guarantees is kept in vector clocks: each
stream, and the host, knows how far every other stream must have come.
"""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

StreamId = int | str  # a string is NCCL's own stream, by the name of its process group
Clock = dict[StreamId, int]  # never changed in place, so that points and threads can share one

DEFAULT = 0  # the default streams of a rank's GPUs count as one
_POOL_SIZE = 32  # for each GPU and priority. After that many, torch hands out the first one again


class Point(NamedTuple):
    """What an event records: a stream's work so far, with all that the stream has waited for."""

    stream: StreamId
    epoch: int
    clock: Clock


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.current: dict[int, int] = {}  # by GPU


class Streams:
    def __init__(self) -> None:
        self.on_new_stream: Callable[[], None] = lambda: None
        self.made: list[tuple[int, int, int]] = []  # GPU, priority, place in pool; from stream 1 on
        self._handed_out: Counter[tuple[int, int]] = Counter()
        self._epochs: defaultdict[StreamId, int] = defaultdict(lambda: 1, {DEFAULT: 1})
        self._clocks: dict[StreamId | None, Clock] = {None: {}}  # None is the host
        self._thread = _ThisThread()

    def new(self, gpu: int, priority: int) -> int:
        place = gpu, priority, self._handed_out[gpu, priority] % _POOL_SIZE
        self._handed_out[gpu, priority] += 1
        if place not in self.made:
            self.made.append(place)
        self.on_new_stream()
        return self.made.index(place) + 1

    def current(self, gpu: int) -> int:
        return self._thread.current.get(gpu, DEFAULT)

    def switch(self, gpu: int, stream: int) -> None:
        self._thread.current[gpu] = stream

    def record(self, stream: StreamId) -> Point:
        epoch = self._epochs[stream]
        self._epochs[stream] += 1
        return Point(stream, epoch, self._clocks.get(stream, {}) | {stream: epoch})

    def wait(self, stream: StreamId | None, point: Point) -> None:
        """Hold a stream's later work, or with None the host, until `point` is reached."""
        clock = self._clocks.get(stream, {})
        later = {other: at for other, at in point.clock.items() if at > clock.get(other, 0)}
        self._clocks[stream] = clock | later

    def wait_stream(self, stream: StreamId | None, other: StreamId) -> None:
        if stream != other:
            self.wait(stream, self.record(other))

    def synchronize(self, gpu: int) -> None:
        """The host waits for every stream of a GPU."""
        for stream in list(self._epochs):
            if isinstance(stream, str) or stream == DEFAULT or self.made[stream - 1][0] == gpu:
                self.wait_stream(None, stream)

    def follows(self, stream: StreamId | None, other: StreamId, epoch: int) -> bool:
        """Whether work that `stream` gets now must run after `other`'s work of that epoch."""
        return (
            stream == other
            or self._clocks[None].get(other, 0) >= epoch
            or self._clocks.get(stream, {}).get(other, 0) >= epoch
        )
