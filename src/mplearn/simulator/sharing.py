"""Say so when ranks that are threads run code which expects a process of its own.

`launch/survey.py` foresees most of that. This is for the runs that stay in threads all the same.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch.distributed as dist

from mplearn.torch_internals.patching import patched
from mplearn.tracing.locations import is_installed, owner_of


@contextlib.contextmanager
def sharing_noticed(is_rank_thread: Callable[[], bool]) -> Iterator[None]:
    notes: dict[str, None] = {}
    real_get_rank, real_start = dist.get_rank, threading.Thread.start

    @functools.wraps(real_get_rank)
    def get_rank(*args: Any, **kwargs: Any) -> int:
        caller = sys._getframe(1)
        if _is_a_package(caller.f_code.co_filename) and is_rank_thread():
            package = caller.f_globals["__name__"].partition(".")[0]
            notes[f"the package {package} asks for its rank, and all ranks share what it keeps"] = (
                None
            )
        elif threading.current_thread() in started:
            notes["a thread asks for its rank, and may get another rank's answer"] = None
        return real_get_rank(*args, **kwargs)

    def start(thread: threading.Thread) -> None:
        if is_rank_thread():
            started.add(thread)
        real_start(thread)

    started: set[threading.Thread] = set()
    try:
        with patched(dist, "get_rank", get_rank), patched(threading.Thread, "start", start):
            yield
    finally:
        started.clear()
        for note in notes:
            print(sharing_note(note), file=getattr(sys.stderr, "target", sys.stderr))


@contextlib.contextmanager
def changes_noticed(modules: Iterable[ModuleType]) -> Iterator[None]:
    """Say so if the ranks change a global of one of these modules, which they share."""
    before = {module: _contents(module) for module in modules}
    yield
    for module, contents in before.items():
        now = _contents(module)
        if changed := [name for name, value in contents.items() if now.get(name) != value]:
            note = f"they changed {module.__name__}.{changed[0]}, which they all share"
            print(sharing_note(note), file=sys.stderr)


def _contents(module: ModuleType) -> dict[str, list[int]]:
    """Which objects its globals and its classes' attributes are, and which they contain."""
    variables = {name: value for name, value in vars(module).items() if not name.startswith("__")}
    for name, value in list(variables.items()):
        if isinstance(value, type) and value.__module__ == module.__name__:
            variables |= {f"{name}.{member}": each for member, each in vars(value).items()}
    return {name: [id(value), *map(id, _items(value))] for name, value in variables.items()}


def _items(value: Any) -> Iterable[Any]:
    return value.values() if type(value) is dict else value if type(value) in (list, set) else ()


def sharing_note(what: str) -> str:
    return (
        f"mplearn: these ranks are threads of one process, but {what}. Results may be wrong. "
        "Give each rank a process, with processes=True (--processes)."
    )


@functools.lru_cache(maxsize=4096)
def _is_a_package(file: str) -> bool:
    return is_installed(file) and owner_of(file) == "user"
