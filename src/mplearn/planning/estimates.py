"""What is predicted for one layout, and how it is shown."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from mplearn.layout import Layout
from mplearn.performance.hardware import NAMED
from mplearn.performance.timeline import format_seconds
from mplearn.planning.jobs import PlannedJob
from mplearn.planning.machines import nearest_fitted
from mplearn.planning.memory import peak_memory
from mplearn.planning.steps import PlannedStep
from mplearn.wording import count, format_bytes, table

LABELS = {
    "compute": "compute",
    "recomputation": "recomputation",
    "tensor": "tensor communication",
    "context": "context communication",
    "pipeline": "pipeline communication",
    "data": "data communication",
    "bubble": "bubble",
    "optimizer": "optimizer",
    "stragglers": "waiting for stragglers",
}


@dataclass(frozen=True, repr=False)
class Estimate:
    """One training step, as predicted."""

    layout: Layout
    microbatch: int  # sequences in each
    microbatches: int
    seconds: dict[str, float]  # the step's parts, by LABELS' keys, without overlapped communication
    memory: dict[str, int]  # the parts of the fullest GPU's peak
    sent_bytes: dict[str, float]  # by the busiest GPU in a step, for each kind of parallelism
    flops: float  # what that GPU computes in a step
    _job: PlannedJob = field(compare=False)

    @classmethod
    def _of(cls, step: PlannedStep) -> Estimate:
        setup = step.setup
        return cls(
            setup.layout,
            setup.microbatch,
            setup.microbatches,
            step.breakdown(),
            {name: round(size) for name, size in peak_memory(setup)._asdict().items()},
            step.sent_bytes(step.busiest),
            step.cost_of(step.busiest).flops,
            setup.job,
        )

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def memory_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return self.memory_bytes <= self._job.machine.hardware.memory_bytes

    @property
    def tokens_per_second(self) -> float:
        return self._job.batch * self._job.model.seq / self.step_seconds

    @property
    def tflops_per_gpu(self) -> float:
        """As Megatron's papers count: with what is recomputed, and all of attention's scores."""
        return self._rate(self.layout.recompute) / 1e12

    @property
    def mfu(self) -> float:
        """Model FLOPs utilisation: the share of the GPUs' peak, not counting what is recomputed."""
        hardware = self._job.machine.hardware
        return self._rate("none") / (hardware.peak_flops or hardware.matmul_flops)

    @property
    def train_flags(self) -> str:
        """For `mplearn train`."""
        microbatches = min(self.microbatches, self._job.batch // self.layout.dp)  # none is empty
        batch = f"--batch {self._job.batch} --microbatches {microbatches}"
        return f"{self.layout.flags()} {batch} --dtype bfloat16"

    def _rate(self, recompute: str) -> float:
        flops = self.tokens_per_second * self._job.model.flops_per_token(recompute)
        return flops / self.layout.ranks

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        totals = (
            "step_seconds",
            "tflops_per_gpu",
            "memory_bytes",
            "fits",
            "mfu",
            "tokens_per_second",
        )
        parts = "seconds", "memory", "sent_bytes", "flops", "microbatch", "microbatches"
        return {name: getattr(self, name) for name in (*totals, *parts, "train_flags")} | {
            "layout": dataclasses.asdict(self.layout),
            "gpus": self.layout.ranks,
            "batch": self._job.batch,
            "parameters": self._job.model.parameters,
            "attention": "fused" if self._job.fused else "unfused",
            "notes": self._notes(),
        }

    def _notes(self) -> list[str]:
        job, layout, notes = self._job, self.layout, notes_on(self._job)
        if reason := layout.why_not(job.model, job.batch):
            notes.append(f"{reason}, so ranks keep copies of them. `mplearn train` cannot do that.")
        if job.batch % layout.dp:
            notes.append(f"--dp {layout.dp} does not divide the batch, so some replicas wait.")
        if job.model.layers % layout.stages:
            notes.append(
                f"{layout.stages} stages do not divide the layers: the first get one more."
            )
        return notes

    def __repr__(self) -> str:
        capacity = format_bytes(self._job.machine.hardware.memory_bytes)
        times = [
            (
                LABELS[name],
                f"{format_seconds(seconds):>8}",
                f"{seconds / self.step_seconds:6.1%}",
                f"{format_bytes(sent):>10} sent" if (sent := self.sent_bytes.get(name)) else "",
            )
            for name, seconds in self.seconds.items()
            if seconds
        ]
        sizes = [(name, f"{size / 1e9:8,.2f} GB") for name, size in self.memory.items()]
        batches = f"{self.microbatches:,} microbatch{'es' * (self.microbatches > 1)}"
        lines = [
            describe(self._job),
            f"{self.layout.flags()}, with {batches} of {count(self.microbatch, 'sequence')}",
            f"\nPredicted step: {format_seconds(self.step_seconds)}, {self.tflops_per_gpu:.0f} "
            f"TFLOP/s a GPU, MFU {self.mfu:.1%}, {self.tokens_per_second:,.0f} tokens a second",
            table(times),
            f"\nPredicted memory of the fullest GPU: {format_bytes(self.memory_bytes)}, which "
            f"{'fits' if self.fits else 'DOES NOT FIT'} in {capacity}",
            table(sizes),
        ]
        return "\n".join([*lines, *[""] * bool(notes := self._notes()), *notes])


def describe(job: PlannedJob) -> str:
    model, machine = job.model, job.machine
    size = model.parameters
    parameters = f"{size / 1e9:,.1f}B" if size >= 1e9 else f"{size / 1e6:,.1f}M"
    return (
        f"{parameters} parameters on {machine.gpus:,} × {machine.hardware.name}; a batch of "
        f"{job.batch:,} × {model.seq:,} tokens; {'fused' if job.fused else 'unfused'} attention; "
        f"{'overlap' if job.overlap else 'no overlap'}"
    )


def notes_on(job: PlannedJob) -> list[str]:
    notes, hardware = [], job.machine.hardware
    if not job.fused:
        notes.append("Attention stores its scores here. For FlashAttention, add --attention fused.")
    fitted = NAMED[nearest_fitted(hardware).lower()]
    if dataclasses.replace(hardware, memory_bytes=fitted.memory_bytes) != fitted:
        notes.append(
            f"No run on this hardware was fitted. It borrows the {fitted.name}'s constants."
        )
    return notes
