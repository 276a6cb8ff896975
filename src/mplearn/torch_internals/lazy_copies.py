"""Copies that take no memory until one side writes."""

import torch
from torch import Tensor


def lazy_copy(tensor: Tensor) -> Tensor:
    return torch._lazy_clone(tensor)


def broke_a_lazy_copy(error: object) -> bool:
    """torch fails an internal check if a lazy copy's storage is resized and then written."""
    return "impl/COW" in str(error)


def storage_key(storage: torch.UntypedStorage) -> int:
    """Tells storages apart. `data_ptr()` counts as a write, and would make the copy."""
    return storage._cdata
