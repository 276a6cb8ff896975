"""Replace an attribute for a while."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    inherited = name not in vars(owner)
    original = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


@contextlib.contextmanager
def once_imported(
    name: str, patch: Callable[[Any], contextlib.AbstractContextManager[Any]]
) -> Iterator[None]:
    """Be in `patch(module)` from when the module is imported. Importing it now would take seconds."""

    class Finder:
        def find_spec(self, wanted: str, path: Any, target: Any = None) -> ModuleSpec | None:
            spec: Any = PathFinder.find_spec(wanted, path) if wanted == name else None
            if spec is not None:
                load = spec.loader.exec_module

                def exec_module(module: Any) -> None:
                    del spec.loader.exec_module
                    load(module)
                    stack.enter_context(patch(module))

                spec.loader.exec_module = exec_module
            return spec

    with contextlib.ExitStack() as stack:
        if name in sys.modules:
            stack.enter_context(patch(sys.modules[name]))
        else:
            sys.meta_path.insert(0, finder := Finder())
            stack.callback(sys.meta_path.remove, finder)
        yield
