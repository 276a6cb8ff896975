"""Say why a rank is over one of its budgets."""

from collections import Counter

from mplearn.checking.report import UNKNOWN, Explanation, Finding
from mplearn.course.project.budgets import Allowances, Spent
from mplearn.course.project.gauges import Readings
from mplearn.tracing import Event
from mplearn.wording import count, format_bytes

_SHOWN_LINES = 5


def overspending(spent: Spent, allowed: Allowances, readings: Readings) -> Finding | None:
    if not (over := [rank for rank, each in enumerate(spent.by_rank) if each > spent.limit]):
        return None
    rank = max(over, key=spent.by_rank.__getitem__)
    where = f" on rank {rank}" * (len(spent.by_rank) > 1)
    said = f"too much: {spent.text(spent.by_rank[rank])}{where} (budget {spent.text(spent.limit)})."
    explanation = _explain(allowed, spent.name, readings.calls[rank])
    return explanation._replace(evidence=said).at(spent.name, over)


def _explain(allowed: Allowances, name: str, events: list[Event]) -> Explanation:
    launch, memory = allowed.launch, "too_much_memory"
    if name == "parameters":
        advice = (
            "A rank holds more weights on its GPU than its share. Shard every matrix, the "
            "embedding and the LM head too, and delete the other stages' layers. A slice is a view "
            "that keeps the whole tensor alive, so `.clone()` it. Keep no whole model on the GPU."
        )
        advice += " Call `fully_shard` on the DP axis of the mesh." * allowed.is_native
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
        return _explain_traffic(allowed, events)
    if launch.microbatches > launch.pp > 1:
        advice = (
            f"A stage has more than {launch.pp} microbatches in flight. After its warm-up it must "
            "run one backward pass for each forward pass (lesson 08)."
        )
        return Explanation("too_many_in_flight", "", advice, memory)
    advice = "With SP, the norms and the residual stream have only this rank's tokens (lesson 10)."
    if launch.cp > 1:
        advice = (
            "With CP, attention must not save its scores. Write it as an autograd function that saves "
            "q, k, v, the output and the LSE, and computes the scores again in backward (lesson 11)."
        )
    return Explanation("too_much_saved_for_backward", "", advice, memory)


def _explain_traffic(allowed: Allowances, events: list[Event]) -> Explanation:
    launch, kind = allowed.launch, "too_much_communication"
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
    stream = allowed.stream / launch.microbatches
    logits = stream / allowed.hidden * (launch.vocab // launch.tp)
    summed = [e for e in events if e.phase == "backward" and e.kind != "send" and e.bytes == stream]
    if launch.tp > 1 and any(e.bytes >= logits > stream and launch.seq in e.shape for e in events):
        said = "The logits travel between the ranks. The loss needs only three numbers per token"
        return Explanation("needless_all_gather", "", f"{said} (lesson 06). {advice}", kind)
    if launch.tp > 1 and len(summed) >= 5 * allowed.layers * launch.microbatches:
        said = (
            f"Backward sums {count(len(summed), 'activation gradient')}. q, k and v read one "
            "input, and so do gate and up. So each block needs only one all-reduce, at its input "
            "(lesson 05)."
        )
        return Explanation("all_reduce_per_branch", "", f"{said} {advice}", kind)
    heads = allowed.workload.config.num_attention_heads
    if launch.cp == launch.ranks and any(e.kind == "send" and heads in e.shape for e in events):
        said = f"What goes round the ring has all {heads} query heads. Send only the KV heads."
        return Explanation("kv_heads_repeated_before_ring", "", f"{said} {advice}", kind)
    return Explanation(UNKNOWN, "", advice, kind)
