"""Keep account of a rank's memory by storage, so that views and aliases count once."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, UntypedStorage

from mplearn.performance.usage import MemoryLevel
from mplearn.torch_internals.observing import is_parameter_or_its_view, storages_of
from mplearn.torch_internals.operators import write_count


class SavedTensor:
    """What autograd holds in place of a tensor that it saves, until backward is done with it."""

    def __init__(self, tensor: Tensor) -> None:
        # A node that held its own output would never be freed. A leaf has no node, and must stay
        # itself, so that backward sees a parameter whose `.data` has been swapped.
        self._tensor = tensor if tensor.is_leaf else tensor.detach()
        self._writes = write_count(self._tensor)

    def unpack(self) -> Tensor:
        # Autograd leaves this check to whoever takes over its saving.
        if write_count(self._tensor) != self._writes:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(self._tensor.shape)}."
            )
        return self._tensor


@dataclass(slots=True, eq=False)
class Allocation:
    counted: bool
    size: int = 0
    savers: int = 0  # how many times autograd has it saved
    part: str = "temporaries"  # what it is for, as far as is known


class Ledger:
    def __init__(self, on_change: Callable[[MemoryLevel], None]) -> None:
        self.level = MemoryLevel(0, 0)
        self._live = self._saved = 0
        self._on_change = on_change
        self._blocks: dict[int, Allocation] = {}
        # A death is only queued when it happens. Python code run at that moment could be on another
        # rank's thread, or swallow the exception that is meant to stop this one.
        self._dead: list[weakref.ref[Any]] = []
        self._watched: dict[int, tuple[weakref.ref[Any], Callable[[], None]]] = {}

    def note(self, storage: UntypedStorage, counted: bool = True) -> None:
        """Hear of a storage that may be new or resized. Whether it counts is settled when new."""
        self.settle()
        key = id(storage)  # torch keeps this object for as long as the memory lives
        if key not in self._blocks:
            self._blocks[key] = Allocation(counted)
            self._when_dead(storage, lambda: self._resize(self._blocks.pop(key), 0))
        if self._blocks[key].counted:
            self._resize(self._blocks[key], storage.nbytes())
            self._publish()

    def save(self, tensor: Tensor) -> SavedTensor:
        saved = SavedTensor(tensor)
        self.settle()
        keys = [] if is_parameter_or_its_view(tensor) else map(id, storages_of(tensor))
        blocks = [self._blocks[key] for key in keys if key in self._blocks]
        self._add_savers(blocks, 1)
        self._when_dead(saved, lambda: self._add_savers(blocks, -1))
        self._publish()
        return saved

    def settle(self) -> None:
        """Take off, in one change, all that has been freed since the last."""
        while self._dead:
            _, release = self._watched.pop(id(self._dead.pop()))
            release()
        self._publish()

    def close(self) -> None:
        self.settle()
        self._watched.clear()
        self._blocks.clear()

    def _when_dead(self, thing: object, release: Callable[[], None]) -> None:
        watch = weakref.ref(thing, self._dead.append)
        self._watched[id(watch)] = watch, release

    def _resize(self, block: Allocation, size: int) -> None:
        growth, block.size = size - block.size, size
        self._live += growth
        self._saved += growth if block.savers else 0

    def _add_savers(self, blocks: list[Allocation], change: int) -> None:
        for block in blocks:
            was_saved = block.savers > 0
            block.savers += change
            self._saved += block.size * ((block.savers > 0) - was_saved)

    def _publish(self) -> None:
        if self.level != (self._live, self._saved):
            self.level = MemoryLevel(self._live, self._saved)
            self._on_change(self.level)
