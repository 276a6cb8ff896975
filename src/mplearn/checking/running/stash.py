"""Keep a large model's tensors in temporary files, so that only the one in use takes memory."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import gc
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mplearn.torch_internals.lazy_copies import lazy_copy
from mplearn.torch_internals.operators import unobserved

LARGE_MODEL = 2**20  # parameters
_LARGE_TENSOR = 2**12  # elements
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h

# By their files, the weights that this process also has in memory.
_originals: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Stored:
    """A float64 tensor in a file."""

    path: str
    shape: torch.Size

    def mapped(self) -> Tensor:
        """Only the parts that are read take memory, and only while the result lives."""
        size = self.shape.numel()
        flat = torch.from_file(self.path, False, size, dtype=torch.float64, device="cpu")
        return flat.view(self.shape)

    def copy(self) -> Tensor:
        with unobserved():
            original = _originals.get(self.path)
            return self.mapped().clone() if original is None else lazy_copy(original)


def loaded(kept: Tensor | Stored) -> Tensor:
    return kept.mapped() if isinstance(kept, Stored) else kept


@dataclass(frozen=True)
class Stash:
    folder: str | None = None  # None for a small model, whose tensors all stay in memory

    def keep(self, tensor: Tensor) -> Tensor | Stored:
        """Its values as they are now."""
        if self.folder and tensor.numel() >= _LARGE_TENSOR and tensor.dtype == torch.float64:
            with contextlib.suppress(OSError), unobserved():  # the disk may be full
                descriptor, path = tempfile.mkstemp(dir=self.folder)
                with os.fdopen(descriptor, "wb") as file:
                    # Copies, since `numpy()` forbids resizing a storage for ever.
                    for part in tensor.detach().flatten().split(2**16):
                        file.write(part.to("cpu", copy=True).numpy().data)
                return Stored(path, tensor.shape)
        return tensor.clone()

    def hollowed(self, module: nn.Module) -> tuple[nn.Module, dict[str, Stored]]:
        """The module without its large weights, and those by name. The ranks put them back."""
        weights, stand_ins = {}, {}
        for name, p in module.named_parameters() if self.folder else ():
            is_plain = type(p) is nn.Parameter and p.is_contiguous()
            if is_plain and isinstance(kept := self.keep(p.detach()), Stored):
                weights[name], _originals[kept.path] = kept, p
                stand_ins[id(p)] = nn.Parameter(p.new_empty(0), p.requires_grad)
        return (copy.deepcopy(module, stand_ins) if weights else module), weights

    @contextlib.contextmanager
    def parked(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """Meanwhile these tensors take no memory, and must not be read."""
        owners = [x for x in tensors if self.folder and x.untyped_storage().nbytes() == x.nbytes]
        kept = [(x, stored) for x in owners if isinstance(stored := self.keep(x), Stored)]
        for tensor, _ in kept:
            tensor.untyped_storage().resize_(0)
        self.tidy()
        try:
            yield
        finally:
            self.tidy()
            for tensor, stored in kept:
                tensor.untyped_storage().resize_(tensor.nbytes)
                tensor.copy_(stored.mapped())
                os.remove(stored.path)

    def copy_eagerly(self) -> None:
        """From now on, each rank reads its own copy of the weights."""
        _originals.clear()

    def tidy(self) -> None:
        """Free what finished ranks have left in reference cycles."""
        if self.folder:
            gc.collect()


@contextlib.contextmanager
def stash_for(module: nn.Module) -> Iterator[Stash]:
    if sum(parameter.numel() for parameter in module.parameters()) < LARGE_MODEL:
        yield Stash()
        return
    with tempfile.TemporaryDirectory(prefix="mplearn-compare-") as folder, _returning_memory():
        yield Stash(folder)


@contextlib.contextmanager
def _returning_memory() -> Iterator[None]:
    """glibc keeps freed blocks of up to 32 MB for each thread, which can triple a run's memory."""
    library = ctypes.CDLL(None)
    if not hasattr(library, "gnu_get_libc_version"):
        yield
        return
    library.mallopt(_M_TRIM_THRESHOLD, 2**23)
    library.mallopt(_M_MMAP_THRESHOLD, 2**20)
    try:
        yield
    finally:  # to the values that glibc reaches by itself in a process with large tensors
        library.mallopt(_M_TRIM_THRESHOLD, 2**26)
        library.mallopt(_M_MMAP_THRESHOLD, 2**25)
