"""The exceptions. Each one's text is a complete explanation, written for the learner."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mplearn.checking import Report
    from mplearn.tracing.diagnosis import Wait
    from mplearn.tracing.hang_summary import Scene


class Error(Exception):
    """The base of every mplearn failure."""

    _scene: Scene | None = None  # drawn beside the text in a notebook
    _is_drawn = False

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a stack, which would only hold mplearn's own frames.
        if self._scene and not self._is_drawn:
            from mplearn.viz.notebook import show_scene

            show_scene(self._scene)
            self._is_drawn = True  # IPython asks again, for its history
        return [f"{type(self).__name__}: {self}"]


class UsageError(Error, ValueError):
    """An argument, flag or file that mplearn cannot use."""


class CannotCopyError(UsageError):
    """A function, or something that it uses, cannot be sent to the ranks."""


class DeadlockError(Error):
    """Some ranks wait for calls that will never come."""

    def __init__(self, text: str, waits: tuple[Wait, ...] = (), cycle: tuple[int, ...] = ()):
        super().__init__(text)
        self.waits = waits
        self.cycle = cycle


class MismatchError(Error):
    """Calls that belong together disagree, or one passes a buffer that no backend can use."""

    def __init__(self, text: str, ranks: tuple[int, ...] = ()):
        super().__init__(text)
        self.ranks = ranks


class RankError(Error):
    """A rank raised, died or ran out of time."""

    def __init__(self, text: str, rank: int = 0, traceback: str = "", exception: str = ""):
        super().__init__(text)
        self.rank = rank
        self.traceback = traceback  # the rank's own, with every frame
        self.exception = exception  # the name of the type that it raised, if it raised


class CheckFailed(Error):
    """An exercise's answer is wrong."""

    def __init__(self, text: str, report: Report | None = None, brief: str = ""):
        super().__init__(text)
        self.report = report
        self._brief = brief or text

    def _render_traceback_(self) -> list[str]:
        return [f"CheckFailed: {self._brief}"]  # the cell has shown the whole report
