"""What a finished run gives back."""

import os
import textwrap
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from mplearn.errors import HazardError, UsageError
from mplearn.performance import Hardware, Timeline, Usage
from mplearn.performance.clock import predict
from mplearn.performance.hardware import resolve
from mplearn.tracing import Hazard, Trace
from mplearn.wording import count, format_ranks

_SHOWN_RANKS = 8
_BACKEND_NAMES = {"sim": "simulated", "gloo": "on gloo", "nccl": "on NCCL"}


@dataclass(frozen=True, repr=False)
class Run:
    results: list[Any]  # what the function returned, by rank
    trace: Trace
    hazards: list[Hazard]
    backend: str  # the one that ran; never "auto"
    nodes: int = 1  # the ranks lie on them in equal blocks
    usage: list[Usage] | None = None  # by rank, with `measure=True`
    ignored: int = 0  # how many hazards `ignore=` left out
    forgotten: int = 0  # how many calls `recent_calls=` left out of the trace

    @property
    def world_size(self) -> int:
        return len(self.results)

    def timeline(self, hardware: str | os.PathLike[str] | Hardware = "a100") -> Timeline:
        """Predict how this run would go on GPUs, one for each rank.

        hardware: "t4", "a100", "h100", a `mplearn.tracing.Hardware`, or a JSON file of one.
        """
        if self.usage is None:
            raise UsageError(
                "A timeline needs a measured run in the simulator: "
                "mplearn.run(fn, world_size, measure=True)."
            )
        return predict(self.trace, self.usage, resolve(hardware), self.nodes)

    def summary(self) -> str:
        calls = self.forgotten + sum(map(len, self.trace))
        real = [hazard for hazard in self.hazards if not hazard._is_only_a_note]
        hazards = count(len(real), "hazard") if real else "no hazards"
        if on_nccl := sum(not hazard.applies for hazard in real):
            hazards += f" ({on_nccl} only on NCCL)"
        if notes := len(self.hazards) - len(real):
            hazards += f", {count(notes, 'note')} about gloo"
        if self.ignored:
            hazards += f", {self.ignored} ignored"
        ranks = f"{count(self.world_size, 'rank')}, {_BACKEND_NAMES[self.backend]}"
        return f"{ranks}: {count(calls, 'communication call')}, {hazards}"

    def _judged(self, strict: bool, ignore: Collection[str]) -> "Run":
        kept = [hazard for hazard in self.hazards if hazard.kind not in ignore]
        run = replace(self, hazards=kept, ignored=len(self.hazards) - len(kept))
        if strict and (failing := [hazard for hazard in kept if hazard.applies]):
            headline = f"The script finished, but has {count(len(failing), 'hazard')}."
            texts = [f"Hazard ({hazard.kind}): {hazard}" for hazard in failing]
            raise HazardError("\n\n".join([headline, *texts]), run)
        return run

    def __repr__(self) -> str:
        results = [
            f"  rank {rank}: {textwrap.shorten(repr(result), 90, placeholder=' ...')}"
            for rank, result in enumerate(self.results[:_SHOWN_RANKS])
        ]
        hazards = [f"Hazard: {hazard}" for hazard in self.hazards]
        return "\n".join([f"Run of {self.summary()}.", *results, *self._usage_lines(), *hazards])

    def _usage_lines(self) -> list[str]:
        """Like ranks share a line, and the ranks that need the most memory come first."""
        alike: dict[str, list[int]] = {}
        for rank, used in sorted(enumerate(self.usage or ()), key=lambda pair: -pair[1].peak_bytes):
            alike.setdefault(repr(used), []).append(rank)
        lines = [f"  {format_ranks(ranks)}: {text}" for text, ranks in alike.items()]
        if left_out := sum(map(len, list(alike.values())[_SHOWN_RANKS:])):
            lines[_SHOWN_RANKS:] = [f"  ... and {count(left_out, 'more rank')}"]
        return ["Measured:", *lines] if lines else []
