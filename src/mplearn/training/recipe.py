"""What a training run is to do, checked before any worker starts."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from mplearn.datasets.text import VOCAB
from mplearn.errors import UsageError
from mplearn.launch.capacity import free_memory
from mplearn.layout import Layout
from mplearn.models import GPTConfig
from mplearn.wording import format_bytes

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float64": torch.float64}
MODELS = {
    # Sixteen heads and eight layers, so that every degree of 2 or 4 fits, and all at once.
    "tiny": GPTConfig(vocab=VOCAB, positions=32, hidden=64, heads=16, layers=8),
    "small": GPTConfig(vocab=VOCAB, positions=128, hidden=192, heads=12, layers=6, dropout=0.1),
    "gpt2": GPTConfig(vocab=VOCAB, dropout=0.1),
}
_WARM_UP = 10  # steps
_MOST_LR = 1e36  # AdamW's step size must fit a float32


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that decides the losses. The layout is no part of it."""

    config: GPTConfig = MODELS["tiny"]
    batch: int = 16
    seed: int = 0
    lr: float | None = None  # by default it falls as the model widens
    weight_decay: float = 0.1
    clip: float = 1.0
    dtype: str = "float32"

    def __post_init__(self) -> None:
        check_whole("--batch", self.batch, 1)
        check_whole("--seed", self.seed, 0)
        if self.lr is None:
            object.__setattr__(self, "lr", 0.128 / self.config.hidden)
        for name in ("lr", "weight_decay", "clip"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                flag = name.replace("_", "-")
                raise UsageError(f"--{flag} must be a number from 0, not {value!r:.40}.")
        if (self.lr or 0) > _MOST_LR:
            raise UsageError(f"--lr can be at most {_MOST_LR:g}, not {self.lr!r:.40}.")
        if self.dtype not in DTYPES:
            raise UsageError(f"--dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r:.40}.")
        if self.config.vocab < VOCAB:
            raise UsageError(f"A token is a byte, so the vocabulary needs {VOCAB} at least.")

    def lr_at(self, step: int) -> float:
        """It does not depend on the last step, so a run can be resumed for longer than was planned."""
        return (self.lr or 0.0) * min(1.0, step / _WARM_UP)

    def microbatches(self, layout: Layout, asked: int | None) -> int:
        """Every replica needs the same number of them, and each needs a sequence."""
        most = self.batch // layout.dp
        if asked is None:
            return min(most, 1 if layout.pp == 1 else 2 * layout.pp)
        check_whole("--microbatches", asked, 1)
        if asked > most:
            raise UsageError(
                f"A batch of {self.batch} gives each of {layout.dp} replicas {most} sequences, too few "
                f"for {asked} microbatches. The nearest possible layout is: {layout.flags()} "
                f"--microbatches {most}"
            )
        return asked

    def check_room(self, layout: Layout, microbatches: int) -> None:
        """Refuse what surely cannot fit, with all its ranks in this machine's own memory."""
        config, itemsize = self.config, DTYPES[self.dtype].itemsize
        weights = config.hidden * (12 * config.layers * config.hidden + config.vocab)
        state = (
            weights * (16 if itemsize <= 4 else 32) * (1 if layout.zero else layout.dp * layout.cp)
        )
        kept = 1 if layout.recompute == "full" else 16
        tokens = self.batch * config.positions / microbatches
        needed = state + tokens * itemsize * (kept * config.hidden * config.layers + config.vocab)
        if needed > (room := free_memory()):
            raise UsageError(
                f"This run needs {format_bytes(needed)} or more, and this machine has "
                f"{format_bytes(room)} free. Use a smaller model or batch, or --recompute full."
            )


def choose_model(model: str | GPTConfig, sizes: dict[str, Any]) -> GPTConfig:
    if isinstance(model, str) and model not in MODELS:
        raise UsageError(f"--model must be one of {', '.join(MODELS)}, not {model!r:.40}.")
    return replace(MODELS[model] if isinstance(model, str) else model, **sizes)


def check_whole(flag: str, value: object, least: int) -> None:
    if type(value) is not int or value < least:
        raise UsageError(f"{flag} must be a whole number from {least}, not {value!r:.40}.")
