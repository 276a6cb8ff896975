"""Look at the calls that a rank makes of a function, just before and just after each."""

from __future__ import annotations

import contextlib
import functools
import gc
import pkgutil
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from types import MethodType, ModuleType
from typing import Any

from mplearn.torch_internals.patching import all_patched, once_imported
from mplearn.tracing.watches import CurrentWitness, Witness

# It takes the rank and the call's arguments. It yields once, and gets the result or the exception.
Look = Callable[..., Generator[None, Any, Any]]

# The last is the run in progress. A module that imports a tap by name keeps it after the run.
_runs: list[CurrentWitness] = [lambda: None]


class _ThreadTaps(threading.local):
    is_busy = False  # within a look
    is_collecting = False  # when garbage is collected is luck, and it may be within a `tell`


_thread = _ThreadTaps()


def current_rank() -> Witness | None:
    """None too where nothing may be told."""
    return None if _thread.is_busy or _thread.is_collecting else _runs[-1]()


class Tap:
    """It is no Python function, since a class that keeps `open` would get a method."""

    def __init__(self, real: Any, look: Look, name: str = "") -> None:
        functools.update_wrapper(self, real)
        self._real, self._look, self._name = real, look, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (rank := current_rank()) is None:
            return self._real(*args, **kwargs)
        try:
            look = self._look(rank, *args, **kwargs)
        except TypeError:  # the real function says better what is wrong with the arguments
            return self._real(*args, **kwargs)
        _resume(look.send, None)
        try:
            result = self._real(*args, **kwargs)
        except BaseException:
            _resume(look.close)
            raise
        _resume(look.send, result)
        return result

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._real  # `os.supports_dir_fd` is a set of functions

    def __hash__(self) -> int:
        return hash(self._real)

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (self._name,)


class _MethodTap(Tap):
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


def _resume(step: Callable[..., Any], *value: Any) -> None:
    _thread.is_busy = True
    try:
        step(*value)
    except StopIteration:
        pass
    finally:
        _thread.is_busy = False


@contextlib.contextmanager
def tapping(current: CurrentWitness) -> Iterator[None]:
    def note_collection(phase: str, _: object) -> None:
        _thread.is_collecting = phase == "start"

    _runs.append(current)
    gc.callbacks.append(note_collection)
    try:
        yield
    finally:
        gc.callbacks.remove(note_collection)
        _runs.pop()


def tapped(taps: Iterable[tuple[Any, str, Look]]) -> AbstractContextManager[None]:
    return all_patched([(owner, name, _tap(owner, name, look)) for owner, name, look in taps])


def when_imported(module: str, looks: dict[str, Look]) -> AbstractContextManager[None]:
    return once_imported(
        module,
        lambda found: tapped((found, n, look) for n, look in looks.items() if n in vars(found)),
    )


_made: dict[tuple[Any, str], Tap] = {}  # making them anew would show in the time of a tiny run


def _tap(owner: Any, name: str, look: Look) -> Tap:
    real = getattr(owner, name)
    if isinstance(real, Tap):
        return real
    if (owner, name) not in _made or _made[owner, name]._real is not real:
        kind = Tap if isinstance(owner, ModuleType) else _MethodTap
        _made[owner, name] = kind(real, look, f"{owner.__name__}:{name}")
    return _made[owner, name]
