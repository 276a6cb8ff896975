"""Find out what a GPU's peak memory is made of, and where the program reaches it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from torch import UntypedStorage

from mplearn.performance.memory import Allocation, Ledger
from mplearn.performance.usage import PARTS, MemoryLevel, PeakMemory
from mplearn.tracing.locations import Location

Moment = tuple[str, Location | None]  # such as "the backward pass", and the program's line


class PeakLedger(Ledger):
    """What a storage is for may show only after the peak, as when it becomes a gradient."""

    def __init__(self, on_change: Callable[[MemoryLevel], None], now: Callable[[], Moment]) -> None:
        super().__init__(on_change)
        self._now = now
        self._most = 0
        self._moment: Moment = "", None
        self._changed: dict[Allocation, int] = {}  # since the peak, with their sizes at that time
        self._at_the_end: PeakMemory | None = None

    def classify(self, storage: UntypedStorage, part: str) -> None:
        """Of two parts, the earlier in `PARTS` holds."""
        if self._dead:
            self.settle()
        if (block := self._blocks.get(id(storage))) and block.part != part:
            block.part = min(block.part, part, key=PARTS.index)

    def restart(self) -> None:
        self.settle()
        self._most, self._moment = self._live, self._now()
        self._changed.clear()

    def peak(self) -> PeakMemory:
        if self._at_the_end:
            return self._at_the_end
        sizes = {block: block.size for block in self._blocks.values()} | self._changed
        parts = Counter[str]()
        for block, size in sizes.items():
            parts[block.part] += size
        return PeakMemory({part: parts[part] for part in PARTS}, *self._moment)

    def close(self) -> None:
        self._at_the_end = self.peak()
        super().close()

    def _resize(self, block: Allocation, size: int) -> None:
        if size == block.size:
            return
        if self._changed.setdefault(block, block.size) == size:
            del self._changed[block]  # so that a long run's temporaries are not kept
        super()._resize(block, size)
        if self._live > self._most:
            self._most, self._moment = self._live, self._now()
            self._changed.clear()

    def _add_savers(self, blocks: list[Allocation], change: int) -> None:
        super()._add_savers(blocks, change)
        for block in blocks:
            block.part = min(block.part, "activations", key=PARTS.index)
