"""Keep account of the storages that lie on a rank's GPUs, from their allocation until their end."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor, UntypedStorage

from mplearn.simulator.allocator import GpuMemory
from mplearn.simulator.races import GpuBlock, Races, StreamWork
from mplearn.simulator.streams import DEFAULT
from mplearn.torch_internals.kernels import own_storage
from mplearn.torch_internals.meshes import is_gpu_shard_of
from mplearn.torch_internals.observing import storages_of, tensors_in
from mplearn.tracing.locations import own_lines, walk


class GpuStorages:
    def __init__(self, races: Races) -> None:
        self.gpus: defaultdict[int, GpuMemory] = defaultdict(GpuMemory)
        self.on_allocation: Callable[[Any, int], None] | None = None  # of a storage, on a GPU
        self._races = races
        self._blocks: dict[int, GpuBlock] = {}  # by the id of the storage, which torch keeps alive
        # A death is only queued when it happens, because that can be on any thread.
        self._dead: list[weakref.ref[Any]] = []
        self._watched: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._witnesses: dict[int, weakref.ref[Any]] = {}

    def find(self, storage: Any, gpu: int) -> GpuBlock | None:
        """None if it is not on a GPU, as far as anyone knows. `gpu` is the current one."""
        if self._dead:
            self.settle()
        if block := self._blocks.get(id(storage)):
            return block
        if not hasattr(storage, "mplearn_label"):
            return None
        if storage.mplearn_label is None:  # torch would have moved it to its mesh's device
            return self._add(storage, gpu, None)
        if storage.mplearn_label.gpu is None:
            return None
        return self._add(storage, storage.mplearn_label.gpu, DEFAULT)  # from before the watching

    def note_new(self, storage: Any, gpu: int, work: StreamWork) -> None:
        if storage is not None and not hasattr(storage, "mplearn_label"):
            self.settle()
            if id(storage) not in self._blocks:  # or a view has only come back
                self._allocate(self._add(storage, gpu, None), work)

    def note_size(self, storage: Any, block: GpuBlock, work: StreamWork) -> None:
        """To resize a storage frees its memory, and allocates anew."""
        if block.size != storage.nbytes():
            block.freed_at = work.location
            self._release(id(storage))
            self._allocate(self._count(storage, block.gpu, None), work)

    def note_where_freed(self, storage: Any, block: GpuBlock) -> None:
        def note(_: object) -> None:
            block.freed_at = next(iter(own_lines(walk(sys._getframe()))), None)

        if id(storage) not in self._witnesses:
            self._witnesses[id(storage)] = weakref.ref(storage, note)

    def settle(self) -> None:
        with contextlib.suppress(IndexError):  # another thread took the last one
            while self._dead:
                self._release(self._watched.pop(id(self._dead.pop()))[1])

    def add_those_alive(self, rank: int, token: object, gpu: int) -> None:
        """Search the heap, for a rank that was not watched from its start."""

        def is_ours(storage: Any) -> bool:
            return getattr(getattr(storage, "mplearn_label", None), "owner", None) is token

        things = gc.get_objects()
        for storage in (thing for thing in things if type(thing) is UntypedStorage):
            if is_ours(storage):
                self.find(storage, gpu)
        # What torch made for itself has no label: a gradient, or a DTensor's shard.
        for tensor in (thing for thing in things if issubclass(type(thing), Tensor)):
            if is_ours(own_storage(tensor)) or is_gpu_shard_of(tensor, rank):
                both = tensors_in([tensor, tensor.grad if tensor.is_leaf else None])
                for storage in (storage for each in both for storage in storages_of(each)):
                    if storage.device.type == "cpu" and not self.find(storage, gpu):
                        self._add(storage, gpu, None)

    def close(self) -> None:
        self.on_allocation = None
        for held in (self._watched, self._witnesses, self._blocks, self._dead):
            held.clear()

    def _add(self, storage: Any, gpu: int, owner: int | None) -> GpuBlock:
        watch = weakref.ref(storage, self._dead.append)
        self._watched[id(watch)] = watch, id(storage)
        return self._count(storage, gpu, owner)

    def _count(self, storage: Any, gpu: int, owner: int | None) -> GpuBlock:
        block = self._blocks[id(storage)] = GpuBlock(gpu, storage.nbytes(), owner)
        self.gpus[gpu].count(block.size, +1)
        if self.on_allocation:
            self.on_allocation(storage, gpu)
        return block

    def _allocate(self, block: GpuBlock, work: StreamWork) -> None:
        if not work.is_trusted:
            self._races.allocated(block, work.asked_on)

    def _release(self, key: int) -> None:
        self._witnesses.pop(key, None)
        if block := self._blocks.pop(key, None):  # two threads may have found it at once
            self.gpus[block.gpu].count(block.size, -1)
            self._races.freed(block)
