"""The exceptions. Each one's text is a complete explanation, written for the learner."""

from typing import Any


class Error(Exception):
    """The base of every mplearn failure."""

    _hang: Any = None  # a `HangSummary` from `tracing`, which a notebook draws above the text
    _is_drawn = False

    def _draw_hang(self) -> None:
        """`viz.formatters` replaces this under IPython."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a stack, which would only hold mplearn's own frames.
        if self._hang and not self._is_drawn:
            self._draw_hang()
            self._is_drawn = True  # IPython asks again, for its history
        return [f"{type(self).__name__}: {self}"]


class UsageError(Error, ValueError):
    """An argument, flag or file that mplearn cannot use."""


class CannotCopyError(UsageError):
    """A function, or something that it uses, cannot be sent to the ranks."""


class DeadlockError(Error):
    """Some ranks wait for calls that will never come.

    `cause` is a stable name for the diagnosis, such as "missing_collective", or "unknown".
    """

    def __init__(
        self,
        text: str,
        waits: tuple[Any, ...] = (),
        cycle: tuple[int, ...] = (),
        cause: str = "unknown",
    ):
        super().__init__(text)
        self.waits = waits  # each stuck rank's call (`event`) and the ranks it waits for (`needs`)
        self.cycle = cycle
        self.cause = cause


class MismatchError(Error):
    """Calls that belong together disagree, or one passes a buffer that no backend can use.

    `cause` is a stable name for the diagnosis, such as "shape_mismatch", or "unknown".
    """

    def __init__(self, text: str, ranks: tuple[int, ...] = (), cause: str = "unknown"):
        super().__init__(text)
        self.ranks = ranks
        self.cause = cause


class RankError(Error):
    """A rank raised, died or ran out of time."""

    def __init__(self, text: str, rank: int = 0, traceback: str = "", exception: str = ""):
        super().__init__(text)
        self.rank = rank
        self.traceback = traceback  # the rank's own, with every frame
        self.exception = exception  # the name of the type that it raised, if it raised


class HazardError(Error):
    """A script finished under `strict=True`, with a hazard for a backend that it asked for."""

    def __init__(self, text: str, run: Any = None):
        super().__init__(text)
        self.run = run  # the finished `mplearn.Run`


class CheckFailed(Error):
    """An exercise's answer is wrong."""

    def __init__(self, text: str, report: Any = None, brief: str = ""):
        super().__init__(text)
        self.report = report  # a `mplearn.Report`, or None
        self._brief = brief or text

    def _render_traceback_(self) -> list[str]:
        return [f"CheckFailed: {self._brief}"]  # the cell has shown the whole report
