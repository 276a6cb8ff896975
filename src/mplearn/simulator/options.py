"""What a run is given besides its program, on every backend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mplearn.layout import Cluster
from mplearn.tracing.watchdog import Timeouts

if TYPE_CHECKING:
    from mplearn.performance.hardware import Hardware
    from mplearn.simulator.mirroring import MirroringAllowed
    from mplearn.tracing.watches import Watch


@dataclass(frozen=True)
class RunOptions:
    cluster: Cluster
    limits: Timeouts
    backend: str = "sim"
    seed: int = 0
    measure: bool = False
    share_gpu: bool = False
    folders: Sequence[str] = ()  # modules from these are imported anew by each rank
    own_group: bool = False  # the program calls `init_process_group` itself
    processes: bool = False  # each simulated rank is a process, and not a thread
    may_share: bool = False  # threads may meet state that is not kept apart by rank
    may_spawn: bool = False  # the program may turn out to be the parent of its ranks
    spawned: bool = False  # these are the ranks that it has started
    watches: Sequence[Watch] = ()  # what is followed on simulated ranks, besides their calls
    trace: bool = True  # whether the calls are kept, which slows real ranks and takes memory
    recent_calls: int | None = None  # how many of each rank's calls to keep at least, if not all
    counts_memory: bool = (
        False  # simulated GPUs count memory from the start, not the first question
    )
    finds_races: bool = False  # they look for races from the start, not from the first new stream
    hardware: Hardware | None = None  # what simulated GPUs say that they are
    values: bool | None = True  # whether a measured run computes them. None decides by their size
    steps: int = 0  # without values, a rank stops after so many optimizer steps. 0 is no limit
    scratch: str | None = None  # a folder for the files that a run without values writes
    mirroring: MirroringAllowed | None = None  # without values, one rank may stand in for others
