"""An error in the search for a cause must neither vanish nor take the verdict away."""

import contextlib
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_notes: ContextVar[list[str]] = ContextVar("notes")


def guarded(diagnosis: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
    """Its result. If it raises, a warning and None."""
    try:
        return diagnosis(*args, **kwargs)
    except Exception as error:
        if isinstance(error, RuntimeWarning):  # an inner diagnosis's, where warnings are errors
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        said = str(error).strip().partition("\n")[0][:200]
        note = (
            f"mplearn's diagnosis `{diagnosis.__name__.lstrip('_')}` could not finish, so what it "
            "looks for may be missed. The rest of the report is not affected. It stopped at "
            f"{Path(frame.filename).name}:{frame.lineno} with {type(error).__name__}: {said}"
        )
        _notes.get([]).append(note)
        warnings.warn(note, RuntimeWarning, stacklevel=2)
        return None


@contextlib.contextmanager
def noting_errors() -> Iterator[list[str]]:
    """The list gets the text of each such warning, for the report."""
    token = _notes.set([])
    try:
        yield _notes.get()
    finally:
        _notes.reset(token)
