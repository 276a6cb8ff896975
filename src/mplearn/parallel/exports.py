"""Export each name at its first use: one method loads no other, and a schedule needs no torch."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any


def lazy_exports(package: str, names: dict[str, str]) -> tuple[Callable[[str], Any], list[str]]:
    """A package's `__getattr__` and `__all__`, from the names that each of its modules defines."""
    homes = {name: module for module, listed in names.items() for name in listed.split()}

    def find(name: str) -> Any:
        if name not in homes and name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return pkgutil.resolve_name(
            f"{package}.{homes[name]}:{name}" if name in homes else f"{package}.{name}:"
        )

    return find, sorted(homes)
