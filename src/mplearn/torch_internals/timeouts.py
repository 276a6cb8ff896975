"""torch does not pass the default group's timeout on to later groups, and a mesh takes none."""

import contextlib
from datetime import timedelta

from torch.distributed import distributed_c10d as c10d

from mplearn.torch_internals.patching import patched


def default_timeout(timeout: timedelta) -> contextlib.AbstractContextManager[None]:
    """Give `timeout` to every new group that does not ask for its own."""
    return patched(c10d, "_get_default_timeout", lambda backend: timeout)
