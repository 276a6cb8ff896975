"""Replace torch's functions so that a rank's simulated GPUs answer them.

A replacement is made once and serves every run, since there are over a hundred. So a module that
imports one by name during a run also gets the right answers in the next.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from mplearn.simulator.devices import Devices
from mplearn.torch_internals.patching import all_patched
from mplearn.tracing.locations import owner_of

CurrentDevices = Callable[[], Devices | None]  # None on any thread that is not a rank's

_runs: list[CurrentDevices] = [lambda: None]  # the last is the one in progress


class Answer(NamedTuple):
    """`give` takes the rank's devices, then the call's own arguments."""

    owner: Any
    name: str
    give: Callable[..., Any]
    for_torch: bool = False  # torch's own calls get it too, and not only the program's
    adapts: bool = False  # `give` first takes the real function


@contextlib.contextmanager
def answered_by(current: CurrentDevices) -> Iterator[None]:
    _runs.append(current)
    try:
        yield
    finally:
        _runs.pop()


def replaced(answers: Iterable[Answer]) -> contextlib.AbstractContextManager[None]:
    return all_patched(
        [(owner, name, _replacement(getattr(owner, name), *how)) for owner, name, *how in answers]
    )


@functools.lru_cache(maxsize=1024)
def _replacement(real: Any, give: Callable[..., Any], for_torch: bool, adapts: bool) -> Any:
    answer = functools.partial(give, real) if adapts else give
    # torch must keep to its CPU paths, also on a machine with real GPUs.
    denies = getattr(real, "__name__", "") == "is_available"

    @functools.wraps(real)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        devices = _runs[-1]()
        if devices and (for_torch or owner_of(sys._getframe(1).f_code.co_filename) != "torch"):
            return answer(devices, *args, **kwargs)
        return False if devices and denies else real(*args, **kwargs)

    return replacement
