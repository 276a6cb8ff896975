"""Will it fit? Judge a measured run against a GPU's memory, and say what the peak is made of."""

from __future__ import annotations

from collections.abc import Sequence

from mplearn.performance.hardware import Hardware
from mplearn.performance.usage import Usage
from mplearn.tracing.hazards import Hazard
from mplearn.tracing.locations import UNKNOWN, Location
from mplearn.wording import count, format_bytes, format_list, format_ranks, paragraph, table

_CLOSE = 0.9  # of the GPU's memory
_SHOWN = 4
_SHARD = "Shard them over more ranks, with FSDP (`fully_shard`), TP or PP."
_SMALLER_BATCH = "Use smaller microbatches with gradient accumulation, or activation checkpointing."
_FIXES = {
    "activations": _SMALLER_BATCH,
    "communication buffers": "For DDP, pass `gradient_as_bucket_view=True`. For FSDP, call "
    "`fully_shard` on each layer.",
}


def ranks_that_overflow(usage: Sequence[Usage], hardware: Hardware) -> list[int]:
    return [
        rank
        for rank, used in enumerate(usage)
        if used._fullest_gpu_bytes > hardware.memory_bytes and not used._offloads
    ]


def memory_hazards(usage: Sequence[Usage], hardware: Hardware) -> list[Hazard]:
    if not (ranks := ranks_that_overflow(usage, hardware)):
        return []
    used = max((usage[rank] for rank in ranks), key=lambda each: each._fullest_gpu_bytes)
    message = (
        f"The predicted peak is {format_bytes(used._fullest_gpu_bytes)}, and one {hardware.name} "
        f"has {format_bytes(hardware.memory_bytes)}."
    )
    location = used.peak and used.peak.location
    fails_on = f"the {hardware.name}, which runs out of memory"
    return [
        Hazard("out_of_memory", tuple(ranks), location or UNKNOWN, message, fails_on, _fix(used))
    ]


def _fix(used: Usage) -> str:
    if used.peak is None:
        return "Shard the model over more ranks, or use smaller microbatches."
    parts = dict(used.peak.parts)
    state = "parameters, gradients and optimizer state"
    parts[state] = sum(map(parts.pop, ["parameters", "gradients", "optimizer state"]))
    largest = max(parts, key=parts.__getitem__)
    if largest == state:
        fix = _SHARD
    elif largest == "temporaries" and "optimizer" in used.peak.phase:
        fix = "Pass `fused=True` to the optimizer."
    elif largest == "temporaries" and not parts["activations"]:
        fix = "Make smaller tensors at this line, or keep them on the host."
    else:
        fix = _FIXES.get(largest, _SMALLER_BATCH)
    return f"The largest part is {largest}, with {format_bytes(parts[largest])}. {fix}"


def describe_fit(usage: Sequence[Usage], hardware: Hardware) -> str:
    used = max(usage, key=lambda each: each._fullest_gpu_bytes)
    total, lines = used._fullest_gpu_bytes, []
    if peak := used.peak:
        alike = [each for each, other in enumerate(usage) if other._fullest_gpu_bytes == total]
        when = f", in {peak.phase}" if peak.phase else ""
        rows = [(part, format_bytes(size).rjust(10)) for part, size in peak.parts.items()]
        lines += [f"The peak is {format_bytes(total)} on {format_ranks(alike)}{when}:"]
        lines += [f"  {peak.location.with_source()}"] if peak.location else []
        lines += [table(rows)]
    return paragraph("\n".join([*lines, _verdict(used, hardware), *_shortcuts(usage)]))


def _verdict(used: Usage, hardware: Hardware) -> str:
    total, capacity = used._fullest_gpu_bytes, hardware.memory_bytes
    gpu = f"the {format_bytes(capacity)} of one {hardware.name}"
    if used._offloads and total > capacity:
        return (
            f"mplearn cannot tell whether this fits in {gpu}. FSDP keeps shards on the host, and "
            "they are counted as if on the GPU."
        )
    if total > capacity:
        return f"Predicted: this does not fit in {gpu}. It needs {format_bytes(total - capacity)} more."
    verdict = (
        f"Predicted: this fits in {gpu}, with {format_bytes(capacity - total)} to spare. Nothing "
        "is reserved for the CUDA context, NCCL or fragmentation"
    )
    return verdict + (", so it may still fail." if total > _CLOSE * capacity else ".")


def _shortcuts(usage: Sequence[Usage]) -> list[str]:
    taken = [used._shortcuts for used in usage if used._shortcuts]
    if not taken:
        return []
    lines = [
        "\nThis run had no values in its large tensors, so no loss or other number that it "
        "computed is real. Hazards in optimizer steps, data and files were not looked for. "
        "--values keeps all values."
    ]
    if stops := [each.stopped_after for each in taken if each.stopped_after]:
        lines.append(
            f"It was stopped after {count(min(stops), 'optimizer step')}, since later steps "
            "usually have the same peak. --steps sets the number."
        )
    elif max(used._steps_taken for used in usage) == 1:
        lines.append("It took only 1 optimizer step. The second usually has a higher peak.")
    if left := [r for r, used in enumerate(usage) if used._shortcuts and used._shortcuts.mirrors]:
        lines.append(
            f"From the first forward pass on, {format_ranks(left)} did not run. They are taken to "
            f"do what rank {len(usage) - 1} does. --all-ranks runs them too."
        )
    if reads := [*dict.fromkeys(line for each in taken for line in each.reads)]:
        lines.append(
            "These lines read placeholders. If those decide what the script does next, the peak "
            "may be wrong:"
        )
        lines += _some([f"  {Location.with_source(line)}" for line in reads])
    if files := [*dict.fromkeys(file for each in taken for file in each.files)]:
        lines.append(f"Not written, moved or removed: {format_list(_some(files))}.")
    return lines


def _some(items: list[str]) -> list[str]:
    left_out = len(items) - _SHOWN
    return items if left_out <= 1 else [*items[:_SHOWN], f"  ... {left_out} more"]
