"""Find a module's or a parameter's name in the model that holds it."""

from __future__ import annotations

import contextlib
import re
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from mplearn.torch_internals.patching import patched

_WRAPPERS = re.compile(r"\b_(fsdp|checkpoint)_wrapped_module\b\.?")
_named_parameters = nn.Module.named_parameters


class _ListedModels(threading.local):  # a rank has a thread to itself
    def __init__(self) -> None:
        self.by_id: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.version = 0


listed = _ListedModels()


def models_noted() -> contextlib.AbstractContextManager[None]:
    """Put each module whose parameters the program asks for in `listed`."""
    real = nn.Module.named_parameters

    def named_parameters(
        self: nn.Module, prefix: str = "", recurse: bool = True, *args: Any, **kwargs: Any
    ) -> Iterator[tuple[str, nn.Parameter]]:
        if recurse and id(self) not in listed.by_id:
            listed.by_id[id(self)] = self
            listed.version += 1
        return real(self, prefix, recurse, *args, **kwargs)

    return patched(nn.Module, "named_parameters", named_parameters)


def family_of(names: Iterable[str]) -> int:
    """A number that is equal on two ranks if they hold the same names, in any order."""
    return zlib.crc32("\n".join(sorted(names)).encode(errors="replace"))


def module_name(module: nn.Module, running: Iterable[nn.Module]) -> tuple[str, int]:
    """Its name in the largest known model that holds it, and the family of that model's names."""
    models = [dict(model.named_modules()) for model in (module, *running, *listed.by_id.values())]
    holders = [model for model in models if any(each is module for each in model.values())]
    model = max(holders, key=len)
    name = next(name for name, each in model.items() if each is module)
    return _WRAPPERS.sub("", name).rstrip("."), family_of(model)


def listed_parameters() -> Iterator[tuple[nn.Parameter, str, int]]:
    """Each with its name in the largest listed model that holds it, and the family of its names."""
    models = [dict(_named_parameters(model)) for model in list(listed.by_id.values())]
    seen = set()
    for model in sorted(models, key=len, reverse=True):
        family = family_of(model)
        for name, parameter in model.items():
            if id(parameter) not in seen:
                seen.add(id(parameter))
                yield parameter, name, family
