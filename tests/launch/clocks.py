"""Let a time limit run out when a program has got somewhere, rather than after a real wait."""

import sys
import threading
import time
import traceback
import types

from mplearn.tracing import watchdog


def run_out_when(condition, monkeypatch, module=watchdog):
    """The module's clock is a day ahead while `condition()` holds."""
    clock = types.SimpleNamespace(monotonic=lambda: time.monotonic() + 86400 * bool(condition()))
    monkeypatch.setattr(module, "time", clock)


def a_rank_is_here():
    """Whether the caller is no rank, and a simulated rank is at a line with the comment "here"."""
    frames = sys._current_frames()
    ranks = [thread.ident for thread in threading.enumerate() if thread.name.startswith("rank ")]
    if threading.get_ident() in ranks:
        return False
    stacks = [traceback.extract_stack(frames[rank]) for rank in ranks if rank in frames]
    return any("  # here" in (frame.line or "") for stack in stacks for frame in stack)
