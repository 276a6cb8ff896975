"""Show a failure on purpose, or a piece of the library's source."""

import contextlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from IPython.display import display

from mplearn.errors import CheckFailed, Error
from mplearn.viz.hangs import draw_hang
from mplearn.viz.html import error_html


@contextlib.contextmanager
def expect(kind: type[BaseException]) -> Iterator[None]:
    """Show the `kind` of error that the block raises, and go on. No such error is an error."""
    try:
        yield
    except kind as error:
        if not isinstance(error, CheckFailed):  # which has shown its report already
            text = f"{type(error).__name__}: {error}"
            display({"text/plain": text, "text/html": error_html(error)}, raw=True)
            if isinstance(error, Error):
                show_hang(error)
    else:
        raise AssertionError(f"This block was expected to raise {kind.__name__}, and it did not.")


def show_hang(error: Error) -> None:
    if error._hang:
        display(draw_hang(error._hang))


def show_source(*objects: Any) -> None:
    """Show the source of functions or classes, so that a lesson needs no second copy of it."""
    source = "\n\n".join(textwrap.dedent(inspect.getsource(item)) for item in objects)
    display({"text/plain": source, "text/markdown": f"````python\n{source}````"}, raw=True)
