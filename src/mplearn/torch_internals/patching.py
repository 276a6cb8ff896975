"""Replace an attribute for a while."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

_INHERITED = object()


def patched(owner: Any, name: str, replacement: Any) -> contextlib.AbstractContextManager[None]:
    return all_patched([(owner, name, replacement)])


@contextlib.contextmanager
def all_patched(replacements: Sequence[tuple[Any, str, Any]]) -> Iterator[None]:
    originals = []
    try:
        for owner, name, replacement in replacements:
            original = vars(owner).get(name, _INHERITED)
            setattr(owner, name, replacement)
            originals.append((owner, name, original))
        yield
    finally:
        for owner, name, original in reversed(originals):
            delattr(owner, name) if original is _INHERITED else setattr(owner, name, original)


@contextlib.contextmanager
def once_imported(
    name: str, patch: Callable[[Any], contextlib.AbstractContextManager[Any]]
) -> Iterator[None]:
    """Be in `patch(module)` from when the module is imported. Importing it now would take seconds."""

    class Finder:
        def find_spec(self, wanted: str, path: Any, target: Any = None) -> ModuleSpec | None:
            if wanted != name:
                return None
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # one may have a patch too
            spec: Any = next(filter(None, (each.find_spec(name, path) for each in later)), None)
            if spec is not None:
                load = spec.loader.exec_module

                def exec_module(module: Any) -> None:
                    vars(spec.loader).pop("exec_module", None)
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
