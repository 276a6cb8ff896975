"""Find the learner's own lines in a stack, and name them as the learner knows them."""

import functools
import importlib.util
import linecache
import operator
import os
import sys
import sysconfig
from collections.abc import Sequence
from types import FrameType
from typing import Any, Literal, NamedTuple

Owner = Literal["user", "mplearn", "torch", "python"]

_MPLEARN = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Found without importing it, so that a command can refuse a bad flag quickly.
_TORCH_SPEC: Any = importlib.util.find_spec("torch")
_TORCH = os.path.dirname(_TORCH_SPEC.origin) + os.sep
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.__file__) + os.sep, "<frozen ")
# mplearn's lines stand in for the learner's only where they are parallel code, not machinery.
_TAUGHT_CODE = tuple(_MPLEARN + package + os.sep for package in ("parallel", "models"))

_MACHINERY = tuple(
    _MPLEARN + package + os.sep
    for package in ("simulator", "launch", "tracing", "torch_internals", "performance", "watching")
)
# The parts of torch that only pass a call on. `_` covers its private packages.
_RELAYS = tuple(
    os.path.join(_TORCH, *name.split("/"))
    for name in (
        "_",
        "overrides.py",
        "distributed/distributed_c10d.py",
        "distributed/c10d_logger.py",
    )
)

_file_of = operator.attrgetter("f_code.co_filename")


class Location(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{_short_name(self.file)}:{self.line}" if self.line else self.file

    def with_source(self) -> str:
        return f"{self}  {self.source}".rstrip()


class PackageLine(Location):
    """A line of an installed package, which knows the program's own line that led to it."""

    called_from: Location

    def with_source(self) -> str:
        return f"{super().with_source()}  (called from {self.called_from})"


UNKNOWN = Location("(unknown line)", 0, "")


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def is_machinery(file: str) -> bool:
    return file.startswith(_MACHINERY)


@functools.lru_cache(maxsize=4096)
def owner_of(file: str) -> Owner:
    if file.startswith(_MPLEARN):
        return "mplearn"
    if file.startswith(_TORCH):
        return "torch"
    # The first wraps torch's deprecated functions, and the second copies a rank's result.
    if file.endswith(("typing_extensions.py", "cloudpickle.py")):
        return "python"
    return "python" if file.startswith(_PYTHON) and not is_installed(file) else "user"


def own_lines(frames: Sequence[FrameType], lines: Sequence[int] = ()) -> tuple[Location, ...]:
    """The learner's lines among `frames`. If there are none, those of the course's library.

    `lines` is for the frames of a traceback, which have moved on since the exception.
    """
    files = list(map(_file_of, frames))
    chosen = [i for i, owner in enumerate(map(owner_of, files)) if owner == "user"]
    chosen = chosen or [i for i, file in enumerate(files) if file.startswith(_TAUGHT_CODE)]
    stack = [
        Location(files[i], lines[i] if lines else frames[i].f_lineno, frames[i].f_code.co_name)
        for i in chosen
    ]
    own = None
    for depth in reversed(range(len(stack))):
        if not is_installed(stack[depth].file):
            own = stack[depth]
        elif own:
            stack[depth] = line = PackageLine(*stack[depth])
            line.called_from = own
    return tuple(stack)


def library_line(frames: Sequence[FrameType]) -> Location:
    """For `frames` with no line of the program: the line of torch or mplearn that made the call."""
    lines = [
        Location(file, frame.f_lineno, frame.f_code.co_name)
        for frame in frames
        if owner_of(file := _file_of(frame)) != "python" and not file.startswith(_MACHINERY)
    ]
    return min(lines, key=lambda line: line.file.startswith(_RELAYS), default=UNKNOWN)


def nearest_line() -> Location:
    """Where the caller is: at the program's innermost line, or else at a library's."""
    frames = walk(sys._getframe(1))
    return next(iter(own_lines(frames)), None) or library_line(frames)


def innermost_own_line() -> Location | None:
    """Quicker than `nearest_line`. A line of an installed package does not count."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if owner_of(file := frame.f_code.co_filename) == "user" and not is_installed(file):
            return Location(file, frame.f_lineno, frame.f_code.co_name)
        frame = frame.f_back
    return None


def walk(frame: FrameType | None) -> list[FrameType]:
    """A live stack, innermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def thread_lines(thread_id: int | None) -> tuple[Location, ...]:
    """Where another thread is now, innermost first."""
    return own_lines(walk(sys._current_frames().get(thread_id or 0)))


def notebook_shell() -> Any:
    """IPython's shell if this process has one, without importing IPython."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def _short_name(file: str) -> str:
    shell = notebook_shell()
    if shell and (cell := shell.compile.format_code_name(file)):
        return str(cell[1])  # "In[7]"
    if file.startswith(_MPLEARN):
        return os.path.join("mplearn", file.removeprefix(_MPLEARN))
    if is_installed(file):
        return file.rpartition("-packages" + os.sep)[2]
    return file.removeprefix(os.getcwd() + os.sep)
