"""What lesson 13's graders share: a mesh as plain numbers, and running an answer on its ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from mplearn.checking import Budget, Case, Finding
from mplearn.checking.comparing import Setting, members_of
from mplearn.checking.judging import budgets
from mplearn.checking.running.ranks import Observation, watching
from mplearn.launch import device
from mplearn.tracing.recorder import calls_so_far

_MOST_REAL_RANKS = 4
_SILENCE = Budget(forward_calls=0)


class Grid:
    """Each axis's size, the outermost first."""

    def __init__(self, **sizes: int) -> None:
        self.sizes, self.ranks = sizes, math.prod(sizes.values())
        places = itertools.product(*map(range, sizes.values()))
        self.coordinates = [dict(zip(sizes, place)) for place in places]  # by rank

    def __str__(self) -> str:
        return " × ".join(f"{axis}={size}" for axis, size in self.sizes.items() if size > 1)

    def along(self, axes: Collection[str], rank: int) -> list[int]:
        """The ranks whose coordinates differ from this one's on `axes` alone."""
        fixed = {a: at for a, at in self.coordinates[rank].items() if a not in axes}
        return [r for r, place in enumerate(self.coordinates) if fixed.items() <= place.items()]

    def mesh(self) -> DeviceMesh:
        shape, names = tuple(self.sizes.values()), tuple(self.sizes)
        return init_device_mesh(device().type, shape, mesh_dim_names=names)


@dataclass
class _Seen(Observation):
    result: Any = None


@dataclass
class MeshCase:
    """Every rank of `grid` runs the answer, which may not communicate."""

    grid: Grid
    prepare: Callable[[], Callable[[], Any]]  # on a rank: sets up, and gives the call to watch
    judge: Callable[[Sequence[Any]], Finding | None]  # takes what that returned, by rank
    checked: str
    off_limits: Collection[str] = ()

    def run(self, setting: Setting) -> Case:
        if self.grid.ranks > _MOST_REAL_RANKS:
            setting = replace(setting, backend="sim", share_gpu=False)
        seen, trace, findings = setting.observe(self._on_rank, members_of(self.grid.ranks))
        if not seen:
            return Case(str(self.grid), findings)
        results = [observation.result for observation in seen if isinstance(observation, _Seen)]
        findings += filter(None, [self.judge(results)])
        findings += budgets.overspending(trace, seen, _SILENCE)
        costs = budgets.costs(trace, _SILENCE, phases=["forward"])
        return Case(str(self.grid), findings, [self.checked], costs, trace)

    def _on_rank(self) -> Observation:
        call = self.prepare()
        seen = _Seen(dist.get_rank(), first_call=calls_so_far())
        with watching(self.off_limits, seen.borrowed):
            seen.result = call()
        return seen
