"""What a rank may hold, compute and send. Replicating everything would give the right weights too."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mplearn.checking.report import UNKNOWN, Explanation, Finding
from mplearn.course.project.gauges import Readings
from mplearn.course.project.milestones import STEPS, LaunchPlan
from mplearn.course.project.workload import TinyWorkload
from mplearn.launch.result import Run
from mplearn.performance import Hardware, Link, Usage
from mplearn.tracing import Event
from mplearn.wording import count, format_bytes

_ELEMENT = 4  # bytes
_ROOM = 1.25  # over a formula, for other designs than the solution's
_ROOM_TO_RECOMPUTE = 1.5
_SMALL_CALLS = 2000  # bytes per step, for counts, losses and norms
_SHOWN_LINES = 5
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
        return self.stream / (
            _ELEMENT * self.hidden * self.launch.tp**self.launch.sequence_parallel
        )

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

    def finding(self, spent: Spent, readings: Readings) -> Finding | None:
        if not (over := [rank for rank, each in enumerate(spent.by_rank) if each > spent.limit]):
            return None
        rank = max(over, key=spent.by_rank.__getitem__)
        where = f" on rank {rank}" * (len(spent.by_rank) > 1)
        said = f"too much: {spent.text(spent.by_rank[rank])}{where} (budget {spent.text(spent.limit)})."
        return (
            self._explain(spent.name, readings.calls[rank])
            ._replace(evidence=said)
            .at(spent.name, over)
        )

    def _explain(self, name: str, events: list[Event]) -> Explanation:
        launch, memory = self.launch, "too_much_memory"
        if name == "parameters":
            advice = (
                "A rank holds more weights on its GPU than its share. Shard every matrix, the "
                "embedding and the LM head too, and delete the other stages' layers. A slice is a view "
                "that keeps the whole tensor alive, so `.clone()` it. Keep no whole model on the GPU."
            )
            advice += " Call `fully_shard` on the DP axis of the mesh." * self.is_native
            return Explanation("holds_more_than_its_shard", "", advice, memory)
        if name == "optimizer state":
            advice = "Give each DP rank's AdamW only its own shard of the parameters (lesson 12)."
            return Explanation("optimizer_state_not_sharded", "", advice, memory)
        if name in ("tokens per step", "compute per step"):
            shares = {
                "A DP rank must run only its own rows of the batch.": launch.dp > 1,
                "A TP rank must multiply only by its own shards.": launch.tp > 1,
                "With SP, its norms must get only its own tokens.": launch.sequence_parallel,
                "A CP rank must run only its own positions.": launch.cp > 1,
                "A stage must run only its own layers.": launch.pp > 1,
            }
            rules = " ".join(rule for rule, applies in shares.items() if applies)
            advice = f"The weights are right, but some work is done more than once. {rules}".strip()
            return Explanation("work_repeated", "", advice, "too_much_compute")
        if name == "predicted time":
            advice = (
                "The stages wait for one another longer than in 1F1B. Stage s of p must run p − s − 1 "
                "forward passes before it waits for a gradient (lesson 08). The time is predicted from "
                "the FLOPs, as if communication were free."
            )
            return Explanation("warm_up_too_short", "", advice, "too_slow")
        if name == "sent per step":
            return self._explain_traffic(events)
        if launch.microbatches > launch.pp > 1:
            advice = (
                f"A stage has more than {launch.pp} microbatches in flight. After its warm-up it must "
                "run one backward pass for each forward pass (lesson 08)."
            )
            return Explanation("too_many_in_flight", "", advice, memory)
        advice = (
            "With SP, the norms and the residual stream must have only this rank's tokens (lesson 10). "
            * launch.sequence_parallel
        ) + (
            "With CP, attention must not save its scores. Write it as an autograd function that saves "
            "q, k, v, the output and the LSE, and computes the scores again in backward (lesson 11)."
            * (launch.cp > 1)
        )
        return Explanation("too_much_saved_for_backward", "", advice.strip(), memory)

    def _explain_traffic(self, events: list[Event]) -> Explanation:
        launch, kind = self.launch, "too_much_communication"
        sizes, calls = Counter[str](), Counter[str]()
        for event in events:
            line = f"{event.kind} of {list(event.shape)} in {event.phase}, at {event.location}"
            sizes[line] += int(event.sent_bytes)
            calls[line] += 1
        lines = [
            f"  {format_bytes(size)} in {calls[line]} × {line}"
            for line, size in sizes.most_common(_SHOWN_LINES)
            if size > sizes.total() / 100
        ]
        advice = "\n".join(["In one step, these send the most:", *lines])
        stream = self.stream / launch.microbatches
        logits = stream / self.hidden * (launch.vocab // launch.tp)
        summed = [
            e for e in events if e.phase == "backward" and e.kind != "send" and e.bytes == stream
        ]
        if launch.tp > 1 and any(
            e.bytes >= logits > stream and launch.seq in e.shape for e in events
        ):
            said = (
                "The logits travel between the ranks. The loss needs only three numbers per token"
            )
            return Explanation("needless_all_gather", "", f"{said} (lesson 06). {advice}", kind)
        if launch.tp > 1 and len(summed) >= 5 * self.layers * launch.microbatches:
            said = (
                f"Backward sums {count(len(summed), 'activation gradient')}. q, k and v read one "
                "input, and so do gate and up. So each block needs only one all-reduce, at its input "
                "(lesson 05)."
            )
            return Explanation("all_reduce_per_branch", "", f"{said} {advice}", kind)
        heads = self.workload.config.num_attention_heads
        if launch.cp == launch.ranks and any(e.kind == "send" and heads in e.shape for e in events):
            said = f"What goes round the ring has all {heads} query heads. Send only the KV heads."
            return Explanation("kv_heads_repeated_before_ring", "", f"{said} {advice}", kind)
        return Explanation(UNKNOWN, "", advice, kind)
