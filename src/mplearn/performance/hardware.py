"""Figures for GPUs and their links, and what a kernel or a collective costs on them.

Every figure is in plain units: FLOPs per second, bytes, bytes per second, seconds.
"""

import dataclasses
import json
import os
import sys
from dataclasses import dataclass
from typing import Any

from mplearn.errors import UsageError
from mplearn.wording import format_list

_ROUND_A_RING = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
_DIRECT = ("all_to_all", "gather", "scatter")
_KINDS = (*_ROUND_A_RING, *_DIRECT, "send", "barrier")
FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")


def _check_figure(name: str, value: object, may_be_zero: bool = False) -> None:
    number = value if isinstance(value, int | float) and not isinstance(value, bool) else -1
    if not 0 <= number <= sys.float_info.max or (number == 0 and not may_be_zero):
        least = "0 or more" if may_be_zero else "above 0"
        raise UsageError(f"{name} must be a finite number {least}, not {value!r:.40}.")


@dataclass(frozen=True, kw_only=True)
class Link:
    bandwidth: float  # what one GPU can send, while it receives as much
    latency: float  # what a call takes however small it is

    def __post_init__(self) -> None:
        _check_figure("bandwidth", self.bandwidth)
        _check_figure("latency", self.latency, may_be_zero=True)


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One kind of GPU, and how a cluster of them is connected."""

    name: str
    matmul_flops: float  # the rate that large 16-bit matmuls really reach
    memory_bytes: float
    memory_bandwidth: float
    within_node: Link
    between_nodes: Link
    kernel_latency: float = 5e-6  # what a kernel takes however small it is
    peak_flops: float | None = None  # the data sheet's 16-bit rate; the clock does not use it
    source: str = ""  # where the figures come from
    fused_attention: tuple[str, ...] = FLOAT_DTYPES[:3]  # in other dtypes, torch stores the scores

    def __post_init__(self) -> None:
        for name in ("name", "source"):
            if not isinstance(getattr(self, name), str):
                raise UsageError(f"{name} must be a string, not {getattr(self, name)!r:.40}.")
        for name in ("matmul_flops", "memory_bytes", "memory_bandwidth"):
            _check_figure(name, getattr(self, name))
        _check_figure("kernel_latency", self.kernel_latency, may_be_zero=True)
        if self.peak_flops is not None:
            _check_figure("peak_flops", self.peak_flops)
        for name in ("within_node", "between_nodes"):
            if not isinstance(link := getattr(self, name), Link):
                raise UsageError(f"{name} needs a bandwidth and a latency, not {link!r:.40}.")
        dtypes = self.fused_attention
        if not isinstance(dtypes, list | tuple) or any(each not in FLOAT_DTYPES for each in dtypes):
            raise UsageError(
                f"fused_attention must be a list of any of {', '.join(FLOAT_DTYPES)}, "
                f"not {dtypes!r:.40}."
            )
        object.__setattr__(self, "fused_attention", tuple(dtypes))

    def kernel_seconds(self, flops: float, moved_bytes: float) -> float:
        """A roofline: compute and memory traffic overlap, so the slower one sets the time."""
        return max(
            flops / self.matmul_flops, moved_bytes / self.memory_bandwidth, self.kernel_latency
        )

    def collective_seconds(self, kind: str, size: float, ranks: int, nodes: int = 1) -> float:
        """A latency, plus the time to send the busiest rank's bytes.

        kind: as in `Event.kind`. A "send" is between 2 ranks.
        size: the bytes of the whole tensor: all of an all-gather's output, of a reduce-scatter's
            input, or of one rank's input to an all-to-all.
        nodes: how many nodes the group's `ranks` are spread over, evenly.
        """
        if kind not in _KINDS:
            raise UsageError(f"kind must be one of {', '.join(_KINDS)}, not {kind!r:.40}.")
        _check_figure("size", size, may_be_zero=True)
        if not 1 <= nodes <= ranks:
            raise UsageError(f"A group of {ranks} ranks cannot be spread over {nodes} nodes.")
        if ranks == 1:
            return 0.0
        others = (ranks - 1) / ranks
        shares = {"all_reduce": 2 * others, "broadcast": 1, "reduce": 1, "send": 1, "barrier": 0}
        sent = size * shares.get(kind, others)
        seconds = sent / self.within_node.bandwidth
        if nodes == 1:
            return self.within_node.latency + seconds
        if kind in _ROUND_A_RING:  # NCCL runs several rings, each leaving by another GPU's link
            leaving = sent * nodes / ranks
        else:
            leaving = size * (nodes - 1) / nodes if kind in _DIRECT else sent
        return self.between_nodes.latency + max(seconds, leaving / self.between_nodes.bandwidth)


T4 = Hardware(
    name="T4",
    peak_flops=65e12,
    matmul_flops=32.5e12,
    memory_bytes=16e9,
    memory_bandwidth=320e9,
    within_node=Link(bandwidth=10e9, latency=40e-6),
    between_nodes=Link(bandwidth=3e9, latency=60e-6),
    fused_attention=("float16", "float32"),  # bfloat16 needs an Ampere GPU or later
    source="Specification, second-hand: peak rate, memory and its bandwidth. Assumed: matmuls at "
    "half the peak, both links, every latency.",
)
A100 = Hardware(
    name="A100",
    peak_flops=312e12,
    matmul_flops=271.2e12,
    memory_bytes=80e9,
    memory_bandwidth=2000e9,
    within_node=Link(bandwidth=235e9, latency=40e-6),
    between_nodes=Link(bandwidth=25e9, latency=60e-6),
    source="Specification of the SXM 80 GB, second-hand: peak rate, memory and its bandwidth. "
    "Measured by stas00/ml-engineering: the best matmul, and all-reduce on 8 GPUs. Between "
    "nodes, the 200 Gb/s per GPU of Narayanan et al. 2021. Assumed: that this rate is "
    "reached, the latency between nodes, a kernel's latency.",
)
H100 = Hardware(
    name="H100",
    peak_flops=989e12,
    matmul_flops=794.5e12,
    memory_bytes=80e9,
    memory_bandwidth=3350e9,
    within_node=Link(bandwidth=370e9, latency=40e-6),
    between_nodes=Link(bandwidth=50e9, latency=60e-6),
    source="Specification of the SXM, second-hand: peak rate, memory and its bandwidth. Measured by "
    "stas00/ml-engineering: the best matmul, and the latency on 8 H200s. From NCCL's issue "
    "threads: all-reduce on 8 GPUs, without in-switch reduction. Assumed: 400 Gb/s per GPU "
    "between nodes, the latency there, a kernel's latency.",
)
NAMED = {"t4": T4, "a100": A100, "h100": H100}


def resolve(hardware: str | os.PathLike[str] | Hardware) -> Hardware:
    """The figures for "t4", "a100" or "h100", for the path of a JSON file, or as they are given."""
    if isinstance(hardware, Hardware):
        return hardware
    if isinstance(hardware, str) and hardware.lower() in NAMED:
        return NAMED[hardware.lower()]
    if not isinstance(hardware, str | os.PathLike) or not os.path.isfile(hardware):
        shown = os.fspath(hardware) if isinstance(hardware, os.PathLike) else hardware
        raise UsageError(
            f"hardware must be {', '.join(NAMED)}, a JSON file or a Hardware, not {shown!r:.200}."
        )
    path = os.fspath(hardware)
    try:
        with open(path, "rb") as file:
            figures = json.load(file)
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read as JSON: {error}.") from None
    try:
        return _from_json(figures, name=os.path.splitext(os.path.basename(path))[0])
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _from_json(given: Any, name: str) -> Hardware:
    """The keys are `Hardware`'s fields. "like" names the hardware that fills in any left out."""
    if not isinstance(given, dict):
        raise UsageError('expected an object, such as {"like": "a100", "memory_bytes": 40e9}.')
    like = given.pop("like", None)
    if like is not None and str(like).lower() not in NAMED:
        raise UsageError(f"like must be one of {', '.join(NAMED)}, not {like!r:.40}.")
    inherited = dataclasses.asdict(NAMED[like.lower()]) if like else {}
    figures = inherited | {"name": name, "source": ""} | given
    for key in ("within_node", "between_nodes"):
        if isinstance(figures.get(key), dict):
            try:
                figures[key] = _build(Link, inherited.get(key, {}) | figures[key])
            except UsageError as error:
                raise UsageError(f"in {key}, {error}") from None
    return _build(Hardware, figures)


def _build(kind: Any, figures: dict[str, Any]) -> Any:
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    if unknown := [key for key in figures if key not in defaults]:
        raise UsageError(f"there is no key {unknown[0]!r:.40}. The keys are {', '.join(defaults)}.")
    needed = [key for key, default in defaults.items() if default is dataclasses.MISSING]
    if missing := [key for key in needed if key not in figures]:
        raise UsageError(
            f'give {format_list(missing)}, or fill in the rest with "like": "a100" at the top.'
        )
    return kind(**figures)
