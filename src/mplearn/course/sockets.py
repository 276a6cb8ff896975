"""How a kernel that we start is reached."""

import contextlib
import tempfile
from collections.abc import Iterator

_LONGEST_FOLDER = 90  # bytes. On macOS, the path of a socket may have 103


@contextlib.contextmanager
def private_sockets() -> Iterator[dict[str, str]]:
    """Options for one `KernelManager`, by which its sockets are files in a folder of their own.

    With TCP, Jupyter picks five free ports and closes them. If another process takes one before
    the kernel has started, the kernel dies.
    """
    fits = len(tempfile.gettempdir().encode()) + len("/tmp12345678") <= _LONGEST_FOLDER
    with tempfile.TemporaryDirectory(dir=None if fits else "/tmp") as folder:
        yield {"transport": "ipc", "ip": f"{folder}/kernel"}
