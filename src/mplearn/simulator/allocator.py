"""The counters that torch's caching allocator would keep for a GPU."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

_MIB = 2**20
_BLOCK = 512  # every allocation is a multiple of this
_SEGMENT = 2 * _MIB  # memory is reserved in multiples of this
_POOLS = "all", "small_pool", "large_pool"
_NAMES = {  # torch's name for a statistic, and the counter that answers it
    **dict.fromkeys(["allocation", "active"], "blocks"),
    **dict.fromkeys(["allocated_bytes", "active_bytes"], "allocated"),
    **dict.fromkeys(["inactive_split", "inactive_split_bytes"], "nothing"),
    "requested_bytes": "requested",
    "reserved_bytes": "reserved",
    "segment": "segments",
}
_NEVER_HAPPEN = "num_alloc_retries", "num_ooms", "num_sync_all_streams", "num_oom_rejections"


@dataclass(slots=True)
class _Statistic:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def add(self, change: int) -> None:
        self.current += change
        if change > 0:
            self.allocated += change
            self.peak = max(self.peak, self.current)
        else:
            self.freed -= change


class GpuMemory:
    """Reserved memory grows as needed until `empty_cache`, and never fragments."""

    def __init__(self) -> None:
        self.fraction = 1.0
        self._counters: defaultdict[tuple[str, str], _Statistic] = defaultdict(_Statistic)

    @property
    def reserved(self) -> int:
        return self._counters["reserved", "all"].current

    def count(self, size: int, sign: int) -> None:
        """An allocation of `size` bytes is made (+1) or freed (-1)."""
        if not size:
            return
        pool = pool_of(size)
        self._add("blocks", pool, sign)
        self._add("requested", pool, sign * size)
        self._add("allocated", pool, sign * _round_up(size, _BLOCK))
        if (missing := self._missing(pool)) > 0:
            self._add("reserved", pool, missing)
            self._add("segments", pool, 1)

    def empty_cache(self) -> None:
        for pool in _POOLS[1:]:
            self._add("reserved", pool, self._missing(pool))
            most = min(
                self._counters["blocks", pool].current,
                self._counters["reserved", pool].current // _SEGMENT,
            )
            self._add("segments", pool, min(0, most - self._counters["segments", pool].current))

    def reset_peaks(self) -> None:
        for counter in self._counters.values():
            counter.peak = counter.current

    def reset_totals(self) -> None:
        for counter in self._counters.values():
            counter.allocated = counter.freed = 0

    def statistics(self) -> dict[str, Any]:
        segments = self._counters["segments", "all"]
        return {
            **{
                name: {pool: asdict(self._counters[counter, pool]) for pool in _POOLS}
                for name, counter in _NAMES.items()
            },
            **dict.fromkeys(_NEVER_HAPPEN, 0),
            "num_device_alloc": segments.allocated,
            "num_device_free": segments.freed,
            "max_split_size": -1,
            "oversize_allocations": asdict(_Statistic()),
            "oversize_segments": asdict(_Statistic()),
        }

    def _add(self, counter: str, pool: str, change: int) -> None:
        self._counters[counter, pool].add(change)
        self._counters[counter, "all"].add(change)

    def _missing(self, pool: str) -> int:
        needed = _round_up(self._counters["allocated", pool].current, _SEGMENT)
        return needed - self._counters["reserved", pool].current


def pool_of(size: int) -> str:
    """Small and large allocations never share memory."""
    return "small_pool" if size <= _MIB else "large_pool"


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
