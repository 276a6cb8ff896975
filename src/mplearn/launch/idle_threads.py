"""Whether a rank's other threads could still make a call. If they could, its wait is no deadlock."""

import os
import sys
import threading
from collections.abc import Collection
from types import FrameType

from mplearn.tracing.locations import is_installed, owner_of, walk

_LOCKS, _POOL = os.sep + "threading.py", os.path.join("futures", "thread.py")
_WAITS_IN = (_LOCKS, _POOL, os.sep + "selectors.py", os.sep + "connection.py")


def working_threads(
    ours: threading.Thread, in_calls: Collection[int]
) -> list[tuple[threading.Thread, FrameType]]:
    """All but the caller, `ours`, and those that a library keeps waiting in the background."""
    if threading.active_count() == 2:
        return []
    frames, left_out = sys._current_frames(), (ours, threading.current_thread())
    others = [thread for thread in threading.enumerate() if thread not in left_out]
    running = [(thread, frames[thread.ident]) for thread in others if thread.ident in frames]
    return [pair for pair in running if pair[0].ident in in_calls or not _is_housekeeping(*pair)]


def are_all_idle(ours: threading.Thread, in_calls: Collection[int]) -> bool:
    """Whether each waits in a call, or with no time limit for another thread."""
    working = working_threads(ours, in_calls)
    return all(thread.ident in in_calls or _waits_for_good(frame) for thread, frame in working)


def _is_housekeeping(thread: threading.Thread, frame: FrameType) -> bool:
    """Such as tqdm's monitor."""
    files = [each.f_code.co_filename for each in walk(frame)]
    is_programs = any(owner_of(file) == "user" and not is_installed(file) for file in files)
    is_for_later = isinstance(thread, threading.Timer)
    return thread.daemon and files[0].endswith(_WAITS_IN) and not (is_programs or is_for_later)


def _waits_for_good(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    waits = frame.f_code.co_name in (
        "wait",
        "join",
        "_wait_for_tstate_lock",
        "_shutdown",
        "_worker",
    )
    return file.endswith((_LOCKS, _POOL)) and waits and frame.f_locals.get("timeout") in (None, -1)
