"""Predict one layout's step, with the best microbatch and chunks where those are left open."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from mplearn.config import share
from mplearn.errors import UsageError
from mplearn.layout import Layout, divisors
from mplearn.planning.configs import Model
from mplearn.planning.estimates import Estimate
from mplearn.planning.jobs import PlannedJob, RunSetup
from mplearn.planning.memory import fits, peak_memory
from mplearn.planning.requests import GPU, checked_flags, job_for, schedules
from mplearn.planning.shapes import check_count
from mplearn.planning.steps import PlannedStep
from mplearn.planning.work import Work


def estimate(
    model: Model,
    *,
    batch: int | None = None,
    microbatch: int | None = None,
    gpu: GPU = "h100",
    overlap: bool = False,
    attention: str | None = None,
    gpus_per_node: int = 8,
    gpu_memory: float | None = None,
    **layout: Any,
) -> Estimate:
    """Predict a training step's time and memory. The arguments are `mplearn estimate`'s flags.

    model: a `TransformerConfig` or `ModelShape`, a preset's name, a config.json, or a name on the
        Hugging Face hub.
    batch: the sequences in a step; by default, about 4 million tokens.
    microbatch: the sequences in each. If it or `chunks` is left out, the quickest that fits is
        taken, or the smallest if none does.
    overlap: whether communication runs beside compute wherever it can.
    attention: "fused", or "unfused", which stores the scores and is the default for a GPT on A100s.
    gpu_memory: in GB, in place of the GPU's own.
    layout: dp, tp, pp, cp, cp_method, sequence_parallel, zero, schedule, chunks and recompute.
    """
    given = checked_flags(layout)
    gpus = Layout(**given).ranks
    job = job_for(model, gpus, batch, gpu, overlap, attention, gpus_per_node, gpu_memory)
    return estimate_job(job, given, microbatch)


def estimate_job(job: PlannedJob, given: Mapping[str, Any], microbatch: int | None) -> Estimate:
    choices = schedules(job.model.layers, given.get("pp", 1), given, split=False)
    layouts = [Layout(**{**given, **choice}) for choice in choices]
    _check(job, layouts[0])
    sizes = _microbatch_sizes(share(job.batch, layouts[0].dp), microbatch)
    setups = [RunSetup(job, layout, size) for layout in layouts for size in sizes]
    fitting = list(filter(fits, setups)) or [min(setups, key=lambda one: sum(peak_memory(one)))]
    work = functools.cache(functools.partial(Work, job))
    return Estimate._of(_quickest(PlannedStep(setup, work(setup.slice)) for setup in fitting))


def _check(job: PlannedJob, layout: Layout) -> None:
    """Unlike the course's trainer, others let several ranks keep a copy of one KV head."""
    model = job.model
    ranks = layout.tp * (layout.cp if layout.cp_method == "ulysses" else 1)
    if model.key_heads and ranks % model.key_heads == 0:
        model = replace(model, key_heads=None)
    layout.check(model, job.batch)


def _microbatch_sizes(sequences: int, given: int | None) -> list[int]:
    sizes = divisors(sequences)
    if given is None:
        return sizes
    check_count("--microbatch", given, 2**24)
    if given not in sizes:
        nearest = min(sizes, key=lambda size: abs(size - given))
        raise UsageError(
            f"--microbatch {given} does not divide a replica's share of the batch, which is "
            f"{sequences}. Use {nearest}, or leave it out to get the best."
        )
    return [given]


def _quickest(steps: Iterable[PlannedStep]) -> PlannedStep:
    """Timing a schedule is slow, so go by the least that each could take, until none can win."""
    bounded = sorted(((step.least_seconds(), step) for step in steps), key=lambda pair: pair[0])
    best, seconds = bounded[0][1], math.inf
    for least, step in bounded:
        if least >= seconds:
            break
        if (own := step.seconds()) < seconds:
            best, seconds = step, own
    return best
