"""What a run is given besides its program, on every backend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mplearn.layout import MAX_RANKS, Cluster  # noqa: F401
from mplearn.tracing.watchdog import Limits

if TYPE_CHECKING:
    from mplearn.performance.meter import Meter


@dataclass(frozen=True)
class RunSetup:
    cluster: Cluster
    limits: Limits
    seed: int = 0
    folders: Sequence[str] = ()  # modules from these are imported anew by each rank
    meters: Sequence[Meter] = ()  # by rank
    own_group: bool = False  # the program calls `init_process_group` itself
    trace: bool = True  # whether the calls are kept, which slows real ranks and takes memory
