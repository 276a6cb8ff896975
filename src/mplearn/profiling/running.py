"""Sweep the tensor-parallel GPT and its parts over ranks and sizes: predicted, or measured."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from mplearn.errors import UsageError
from mplearn.launch import capacity
from mplearn.launch.backends import check_world_size, choose_backend, gpu_count, why_not_nccl
from mplearn.layout import check_whole
from mplearn.performance.hardware import Hardware, resolve
from mplearn.profiling import sweeps
from mplearn.profiling.profiles import Profile, Row
from mplearn.profiling.sweeps import GPUS_PER_NODE, PARTS, UNUSED, Point, choices_of, varied
from mplearn.wording import count, format_bytes, format_list

if TYPE_CHECKING:
    import torch

MOST_SIMULATED_LAYERS = 4096
MOST_STEPS = 10_000

Sizes = int | Iterable[int] | None


def profile(
    part: str | Iterable[str] = PARTS,
    *,
    ranks: Sizes = None,
    vocab: Sizes = None,
    hidden: Sizes = None,
    heads: Sizes = None,
    layers: Sizes = None,
    batch: Sizes = None,
    seq: Sizes = None,
    dtype: str | torch.dtype | Iterable[str | torch.dtype] | None = None,
    backend: str = "sim",
    hardware: str | os.PathLike[str] | Hardware | None = None,
    warmup: int = 3,
    repeats: int = 10,
    timeout: float = 300.0,
    progress: Callable[[str], object] = lambda line: None,
) -> Profile:
    """Time, memory, parameters and bytes sent, for every combination of the parts and sizes.

    part: "embedding", "mlp", "attention", "layer" or "gpt". Like each size, one or several.
    backend: "sim" predicts for `hardware` (an A100 unless given). The others measure.
    warmup, repeats: the steps to discard and to time, when measuring.
    timeout: seconds for one point.
    progress: is given a line of text before each point.

    A point that cannot be split is skipped. After a failed point or an interrupt, the profile says
    so and keeps its other rows.
    """
    given = {"ranks": ranks, "vocab": vocab, "hidden": hidden, "heads": heads, "layers": layers}
    given |= {"batch": batch, "seq": seq, "dtype": dtype}  # type: ignore[dict-item]
    chosen = {name: choices_of(name, value) for name, value in given.items() if value is not None}
    parts = choices_of("part", part)
    check_whole("warmup", warmup, 0, MOST_STEPS)
    check_whole("repeats", repeats, 1, MOST_STEPS)
    if not isinstance(timeout, int | float) or not 0 < timeout <= 86_400:
        raise UsageError(f"timeout must be above 0 and at most 86,400 s, not {timeout!r:.40}.")
    if hardware is not None and backend in ("gloo", "nccl", "auto"):
        raise UsageError(f"hardware is for predictions, and {backend} measures. Drop one of them.")
    backend, remark = choose_backend(
        backend, max(chosen.get("ranks", [1])) if backend == "auto" else 1
    )
    points = sweeps.points_of(parts, _default_sizes(backend) | chosen)
    skipped = {point: why for point in points if (why := point.why_it_cannot_be_split())}
    points = [point for point in points if point not in skipped]
    _check_sweep(points, skipped, backend)

    gpu = resolve("a100" if hardware is None else hardware)
    title = f"Predicted for {gpu.name} GPUs, not measured"
    if backend != "sim":
        title = f"Measured on {backend}: the slowest rank, median of {count(repeats, 'step')}"
    result = Profile(title, skipped=skipped)
    if unused := [name for name in chosen if all(name in UNUSED[part] for part in parts)]:
        result.notes.append(f"Ignored {format_list(unused)}: no part here has that size.")
    if remark:
        progress(remark)
    from mplearn.profiling.measuring import Sweep  # torch, now that the flags are checked

    sweep = Sweep(points, result, gpu, timeout, progress)
    try:
        if backend == "sim":
            sweep.predict()
        else:
            sweep.measure(backend, warmup, repeats)
    except KeyboardInterrupt:
        result.interrupted = True
    result.rows = [sweep.rows[point] for point in points if point in sweep.rows]
    result.notes += _doubts(result.rows, gpu, varied(points))
    return result


def _default_sizes(backend: str) -> dict[str, list[Any]]:
    sizes = {name: choices_of(name, value) for name, value in sweeps.DEFAULTS[backend].items()}
    if backend == "nccl":
        sizes["ranks"] = [ranks for ranks in sizes["ranks"] if ranks <= gpu_count()]
    return sizes


def _check_sweep(points: Sequence[Point], skipped: dict[Point, str], backend: str) -> None:
    if not points:
        raise UsageError(f"Nothing in this sweep can be split. {next(iter(skipped.values()))}")
    most = max(point.ranks for point in points)
    check_world_size(most, simulated=backend == "sim")
    if backend == "nccl" and (reason := why_not_nccl(most)):
        raise UsageError(f"Cannot use NCCL: {reason}. Give fewer ranks, or use the backend sim.")
    work = sum(point.ranks * min(point.layers or 1, 1 + 2) for point in points)  # see `simulate`
    if work > MOST_SIMULATED_LAYERS:
        raise UsageError(
            f"This sweep would simulate {work:,} layers on all its ranks, and the most is "
            f"{MOST_SIMULATED_LAYERS:,}. Give fewer ranks or shorter lists."
        )


def _doubts(rows: Sequence[Row], gpu: Hardware, swept: Sequence[str]) -> list[str]:
    notes = []
    predicted = [row for row in rows if row.backend == "sim"]
    if over := [row.describe(swept) for row in predicted if row.peak_bytes > gpu.memory_bytes]:
        room = format_bytes(gpu.memory_bytes)
        notes.append(f"Would not fit the {room} of one {gpu.name}: {', '.join(over)}.")
    if spread := {row.ranks: row.nodes for row in predicted if row.nodes > 1}:
        places = format_list(
            [f"{ranks} ranks lie on {nodes} nodes" for ranks, nodes in spread.items()]
        )
        notes.append(f"A node has {GPUS_PER_NODE} GPUs, so {places}.")
    if unfused := {row.dtype for row in predicted if row.heads} - {*gpu.fused_attention}:
        notes.append(
            f"The {gpu.name} has no fused attention in {format_list(sorted(unfused))}, so the "
            "scores are stored, and counted here."
        )
    if any(row.dtype in ("float32", "float64") for row in predicted):
        notes.append("Matmuls are predicted at the 16-bit rate, which flatters wider dtypes.")
    if any(row.backend == "gloo" and row.ranks > capacity.cores() for row in rows):
        cores = count(capacity.cores(), "core")
        notes.append(f"This machine has {cores}. More ranks than that take turns, and look slow.")
    return notes
