"""Where the ranks are, and how a model is laid out over them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Protocol

from mplearn.errors import UsageError
from mplearn.parallel.pipeline.builders import BUILDERS

CHUNKS = {name: chunks for name, (_, chunks) in BUILDERS.items()}  # by schedule
_CHOICES = {
    "cp_method": ("ring", "ulysses"),
    "zero": (0, 1, 2, 3),
    "schedule": tuple(CHUNKS),
    "recompute": ("none", "selective", "full"),
}
_DEGREES = ("dp", "tp", "pp", "cp")


@dataclass(frozen=True)
class Cluster:
    """Ranks lie on the nodes in equal blocks, as torchrun puts them."""

    world_size: int
    nodes: int = 1
    gpus: int = 0  # simulated ones, on each node

    def __post_init__(self) -> None:
        for name, value, least in (
            ("ranks", self.world_size, 1),
            ("nodes", self.nodes, 1),
            ("GPUs", self.gpus, 0),
        ):
            if type(value) is not int or value < least:
                raise UsageError(
                    f"The number of {name} must be a whole number from {least}, not {value!r}."
                )
        if self.world_size % self.nodes:
            raise UsageError(
                f"{self.world_size} ranks cannot be shared evenly among {self.nodes} nodes. "
                "Choose a number of nodes that divides the number of ranks."
            )

    @property
    def ranks_per_node(self) -> int:
        return self.world_size // self.nodes

    def node_of(self, rank: int) -> int:
        return rank // self.ranks_per_node

    def local_rank(self, rank: int) -> int:
        return rank % self.ranks_per_node

    def environment(self, rank: int) -> dict[str, str]:
        """The variables by which torchrun tells a process who it is."""
        return {
            "RANK": str(rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": str(self.local_rank(rank)),
            "LOCAL_WORLD_SIZE": str(self.ranks_per_node),
            "GROUP_RANK": str(self.node_of(rank)),
            "GROUP_WORLD_SIZE": str(self.nodes),
            "MASTER_ADDR": "127.0.0.1",  # for scripts that read these two; no port is opened
            "MASTER_PORT": "29500",
        }


class Sizes(Protocol):
    """What a layout needs to know of a model."""

    @property
    def vocab(self) -> int: ...
    @property
    def positions(self) -> int: ...  # the length of the sequences that it is trained on
    @property
    def heads(self) -> int: ...
    @property
    def key_heads(self) -> int | None: ...
    @property
    def mlp_hidden(self) -> int | None: ...
    @property
    def layers(self) -> int: ...


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The degrees of data, tensor, pipeline and context parallelism, and how each is done.

    Ranks are numbered with the tensor group innermost, then context, data and pipeline, so that those
    which talk most are neighbours. ZeRO shares its state over the data and context ranks together.
    """

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    cp_method: str = "ring"
    sequence_parallel: bool = False
    zero: int = 0
    schedule: str = "1f1b"  # with several chunks, that is "interleaved"
    chunks: int | None = None  # stages on each pipeline rank; by default, what the schedule implies
    recompute: str = "none"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                listed = ", ".join(map(str, choices))
                raise UsageError(f"{_flag(name)} must be one of {listed}, not {value!r:.40}.")
        if self.chunks is None:
            object.__setattr__(self, "chunks", CHUNKS[self.schedule])
        for name in (*_DEGREES, "chunks"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise UsageError(f"--{name} must be a whole number from 1, not {value!r:.40}.")
        if self.schedule in ("1f1b", "interleaved"):
            object.__setattr__(self, "schedule", "1f1b" if self.chunks == 1 else "interleaved")
        elif self.chunks != (usual := CHUNKS[self.schedule]):
            raise UsageError(
                f"--schedule {self.schedule} goes with --chunks {usual}, not {self.chunks}. Leave "
                "--chunks out, or use --schedule interleaved."
            )

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def stages(self) -> int:
        return self.pp * (self.chunks or 1)

    def flags(self) -> str:
        """As on the command line, without those that have their default."""
        words = []
        for name, default in ((field.name, field.default) for field in fields(self)):
            value = getattr(self, name)
            if value != (CHUNKS[self.schedule] if name == "chunks" else default):
                words.append(_flag(name) if value is True else f"{_flag(name)} {value}")
        return " ".join(words) or "--dp 1"

    def why_not(self, model: Sizes, batch: int) -> str | None:
        """Why this model cannot be trained so, on batches of that many sequences. None if it can."""
        key_heads = model.key_heads or model.heads
        heads = f"{key_heads} {'heads' if key_heads == model.heads else 'key heads'}"
        if key_heads % self.tp:
            return f"--tp {self.tp} does not divide the model's {heads}"
        if self.tp > (fewest := min(model.vocab, model.mlp_hidden or model.vocab)):
            return f"--tp {self.tp} is more than the {fewest} outputs of one of the model's layers"
        if self.cp_method == "ulysses" and key_heads % (self.tp * self.cp):
            return f"Ulysses needs --tp × --cp, {self.tp * self.cp}, to divide the model's {heads}"
        if (pieces := self.cp * (self.tp if self.sequence_parallel else 1)) > model.positions:
            return f"A sequence of {model.positions} tokens cannot be cut into {pieces} pieces"
        if self.stages > model.layers:
            return (
                f"The model's {model.layers} layers are too few for {self.stages} pipeline stages"
            )
        if self.dp > batch:
            return f"A batch of {batch} is too small for --dp {self.dp}"
        return None

    def check(self, model: Sizes, batch: int, ranks: int | None = None) -> None:
        """Refuse an impossible layout, or one that is not for `ranks`, and name the nearest that is."""
        reason = self.why_not(model, batch)
        if reason is None and ranks not in (None, self.ranks):
            reason = f"The layout needs {self.ranks} ranks (dp × tp × pp × cp), not {ranks}"
        if reason is not None:
            nearest = self.nearest(model, batch, ranks)
            if nearest is None:
                raise UsageError(f"{reason}. No layout of this model and batch has {ranks} ranks.")
            raise UsageError(f"{reason}. The nearest possible layout is: {nearest.flags()}")

    def nearest(self, model: Sizes, batch: int, ranks: int | None = None) -> Layout | None:
        """The possible layout whose degrees differ least, as ratios. A tie goes to fewer ranks."""
        base = self
        if self.stages > model.layers and (self.schedule == "interleaved" or model.layers == 1):
            base = replace(self, schedule="1f1b", chunks=max(1, model.layers // self.pp))
        candidates = base._repairs(model, batch) if ranks is None else base._with_ranks(ranks)

        def distance(other: Layout) -> tuple[float, int]:
            ratios = (getattr(other, name) / getattr(self, name) for name in _DEGREES)
            return round(sum(abs(math.log(ratio)) for ratio in ratios), 9), other.ranks

        possible = (other for other in candidates if other.why_not(model, batch) is None)
        return min(possible, key=distance, default=None)

    def _repairs(self, model: Sizes, batch: int) -> Iterator[Layout]:
        dp, pp = min(self.dp, batch), min(self.pp, model.layers // (self.chunks or 1))
        heads = divisors(model.key_heads or model.heads)
        for tp in heads:
            longest = model.positions // (tp if self.sequence_parallel else 1)
            for cp in (*heads, max(1, min(self.cp, longest))):
                yield replace(self, dp=dp, tp=tp, pp=pp, cp=cp)

    def _with_ranks(self, ranks: int) -> Iterator[Layout]:
        for tp in divisors(ranks):
            for pp in divisors(ranks // tp):
                for cp in divisors(ranks // tp // pp):
                    yield replace(self, dp=ranks // tp // pp // cp, tp=tp, pp=pp, cp=cp)


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
