"""What a rank may hold, compute and send. Replicating everything would give the right weights too."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mplearn.course.project.gauges import Readings
from mplearn.course.project.milestones import STEPS, LaunchPlan
from mplearn.course.project.workload import TinyWorkload
from mplearn.launch.result import Run
from mplearn.performance import Hardware, Link, Usage
from mplearn.wording import format_bytes

_ELEMENT = 4  # bytes
_ROOM = 1.25  # over a formula, for other designs than the solution's
_ROOM_TO_RECOMPUTE = 1.5
_SMALL_CALLS = 2000  # bytes per step, for counts, losses and norms
_FREE = Link(bandwidth=1e30, latency=0)
_ONLY_FLOPS = Hardware(
    name="ideal",
    matmul_flops=1,
    memory_bytes=1e30,
    memory_bandwidth=1e30,
    kernel_latency=0,
    within_node=_FREE,
    between_nodes=_FREE,
)


class Spent(NamedTuple):
    name: str
    by_rank: Sequence[float]
    limit: float
    shown: str  # a format for one number, or "" for bytes

    def text(self, number: float) -> str:
        return self.shown.format(number) if self.shown else format_bytes(number)


@dataclass
class Allowances:
    """The formulas of the brief, for the rank with the largest share."""

    workload: TinyWorkload
    launch: LaunchPlan
    is_native: bool

    def __post_init__(self) -> None:
        config, launch = self.workload.config, self.launch
        self.hidden, self.kv = config.hidden_size, config.num_key_value_heads * config.head_dim
        self.layers = math.ceil(launch.layers / launch.pp)
        layer = self.hidden * (2 * self.hidden + 2 * self.kv + 3 * config.intermediate_size)
        head = launch.vocab * self.hidden
        self.stage_share = (self.layers * layer + head) / (launch.layers * layer + head)
        self.embedding = _ELEMENT * math.ceil(launch.vocab / launch.tp) * self.hidden
        embeddings = 2 if launch.pp == 1 and not launch.is_tied else 1
        norms = (2 * self.layers + 1) * self.hidden
        self.shard = (
            _ELEMENT * (self.layers * layer / launch.tp + norms) + embeddings * self.embedding
        )
        # One [tokens, hidden] tensor, for all of a rank's microbatches together.
        self.stream = _ELEMENT * launch.batch * launch.seq * self.hidden / (launch.dp * launch.cp)

    @property
    def parameters(self) -> float:
        if self.is_native:
            return _ROOM * self.shard / self.launch.dp
        return 1.1 * self.shard * (1 + self.launch.zero / self.launch.dp)  # ZeRO may copy its shard

    @property
    def optimizer_state(self) -> float:
        if not (self.launch.zero or self.is_native):
            return 2 * self.parameters
        return 2 * (_ROOM * self.shard / self.launch.dp + self.embedding)

    def activations(self, one_device: Usage) -> float:
        launch = self.launch
        sharded = self.stage_share * one_device.saved_bytes / (launch.dp * launch.cp * launch.tp)
        gathered = (2 * self.layers + 1) * self.stream * (launch.tp > 1)
        in_flight = min(launch.pp, launch.microbatches) / launch.microbatches
        return _ROOM * in_flight * (sharded + gathered)

    def flops(self, one_device: Usage) -> float:
        ranks = self.launch.ranks // self.launch.pp
        return _ROOM_TO_RECOMPUTE * self.stage_share * one_device.flops / ranks

    @property
    def step_time(self) -> float:
        """Over the busiest rank's compute, which is 1F1B's bubble."""
        return _ROOM * (1 + (self.launch.pp - 1) / self.launch.microbatches)

    @property
    def sent(self) -> float:
        launch, t = self.launch, self.launch.tp

        def all_reduce(size: float, ranks: int) -> float:
            return 2 * size * (ranks - 1) / ranks

        # SP may all-gather each region's input again in backward, which is half an all-reduce.
        regions = (2 * self.layers + 1) * (2.5 if launch.sequence_parallel else 2)
        tensor = all_reduce(regions * self.stream + 3 * self.stream / self.hidden, t)
        pipeline = (launch.pp > 1) * (2 * self.stream + launch.is_tied * self.embedding)
        block = 2 * self.stream * self.kv / self.hidden / t
        context = (launch.cp > 1) * self.layers * 3 * launch.cp * block
        data = all_reduce(self.shard, launch.dp) + all_reduce(self.shard, launch.cp)
        data += launch.zero * all_reduce(self.shard, launch.dp * launch.cp) / 2
        return _ROOM * (tensor + pipeline + context + data) + _SMALL_CALLS

    @property
    def tokens(self) -> float:
        """Through one norm."""
        shards = self.launch.tp if self.launch.sequence_parallel else 1
        return self.stream / (_ELEMENT * self.hidden * shards)

    def spending(self, run: Run, readings: Readings, one_device: Usage | None) -> Iterator[Spent]:
        launch = self.launch
        if launch.gpus:
            for part, limit in (
                ("parameters", self.parameters),
                ("optimizer state", self.optimizer_state),
            ):
                yield Spent(part, [held[part] for held in readings.held], limit, "")
        tokens = [max(by_norm.values(), default=0) for by_norm in readings.tokens]
        if any(tokens):  # they are counted at norms that are modules
            yield Spent("tokens per step", tokens, self.tokens, "{:.0f}")
        if not self.is_native:
            sent = [sum(event.sent_bytes for event in events) for events in readings.calls]
            yield Spent("sent per step", sent, self.sent, "")
        if not (run.usage and one_device):
            return
        flops = [used.flops / STEPS / 1e6 for used in run.usage]
        yield Spent("compute per step", flops, self.flops(one_device) / STEPS / 1e6, "{:.1f} MFLOP")
        if launch.sequence_parallel or launch.pp * launch.cp > 1:
            saved = [used.saved_bytes for used in run.usage]
            yield Spent("saved activations", saved, self.activations(one_device), "")
        if launch.microbatches > launch.pp > 1:
            slowdown = run.timeline(_ONLY_FLOPS).seconds / max(used.flops for used in run.usage)
            yield Spent("predicted time", [slowdown], self.step_time, "{:.2f} × the compute")
