"""A training run: got ready in one process, and then carried out by every rank."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mplearn.datasets.text import VOCAB, Sequences, default_text, fingerprint, read_text
from mplearn.errors import UsageError
from mplearn.launch import device
from mplearn.layout import Layout
from mplearn.models import GPTConfig
from mplearn.training import checkpoints
from mplearn.training.recipe import DTYPES, Recipe, check_whole, choose_model
from mplearn.training.trainer import Trainer

_TEMPERATURE = 0.7


class Progress(NamedTuple):
    step: int
    loss: float
    tokens_per_second: float


@dataclass(frozen=True)
class Outcome:
    losses: list[float]  # of every step from the first, also those before a resume
    sample: str  # what the model then writes
    diverged: bool = False  # whether it stopped because the next loss was not finite


@dataclass(kw_only=True)
class Request:
    """What was asked for. `None`, or a key left out, means the checkpoint's value or the default."""

    layout: Layout
    steps: int
    model: str | GPTConfig | None = None
    sizes: dict[str, Any] = field(default_factory=dict)  # changes to the model
    settings: dict[str, Any] = field(default_factory=dict)  # the rest of the `Recipe`
    microbatches: int | None = None
    data: str | os.PathLike[str] | None = None
    checkpoint_dir: str | os.PathLike[str] | None = None
    save_every: int | None = None
    resume: bool = False
    sample: int = 0

    @contextlib.contextmanager
    def prepared(self, ranks: int | None = None) -> Iterator[Job]:
        """Check everything, and keep other runs out of the checkpoint folder meanwhile."""
        check_whole("--steps", self.steps, 1)
        check_whole("--sample", self.sample, 0)
        if self.save_every is not None:
            check_whole("--save-every", self.save_every, 1)
        if self.checkpoint_dir is None:
            if self.resume or self.save_every:
                raise UsageError("--resume and --save-every need --checkpoint-dir DIR too.")
            yield self._job(None, None, ranks)
            return
        folder = Path(self.checkpoint_dir).expanduser().absolute()
        if not self.resume:
            self._job(folder, None, ranks)  # a run that is refused should leave no folder behind
        with checkpoints.claim(folder, self.resume):
            yield self._job(folder, checkpoints.latest(folder) if self.resume else None, ranks)

    def _job(
        self, folder: Path | None, start: checkpoints.Checkpoint | None, ranks: int | None
    ) -> Job:
        text = default_text() if self.data is None else read_text(self.data)
        if start is None:
            recipe = Recipe(config=choose_model(self.model or "tiny", self.sizes), **self.settings)
        else:
            recipe = self._resumed_recipe(start, text)
        self.layout.check(recipe.config, recipe.batch, ranks)
        asked = self.microbatches
        if asked is None and start is not None and start.layout == self.layout:
            saved = start.notes.get("microbatches")  # they decide dropout's masks
            asked = saved and min(saved, recipe.batch // self.layout.dp)
        microbatches = recipe.microbatches(self.layout, asked)
        Sequences(text, recipe.config.positions, recipe.seed)
        return Job(self, recipe, microbatches, text, folder, start)

    def _resumed_recipe(self, start: checkpoints.Checkpoint, text: bytes) -> Recipe:
        if not {"recipe", "text", "position", "losses"} <= start.notes.keys():
            raise UsageError(
                f"{start.path} was not saved by mplearn train, which cannot resume it."
            )
        config = choose_model(self.model or start.config, self.sizes)
        for name, value in asdict(config).items():
            if value != (saved := getattr(start.config, name)):
                raise UsageError(
                    f"{start.path} holds a model with {name}={saved}, not {value}. Leave out the "
                    "model's flags to resume it, or use another --checkpoint-dir."
                )
        if fingerprint(text) != start.notes["text"]:
            raise UsageError(
                f"{start.path} was trained on another text ({start.notes.get('source')}). Give the "
                "same --data, or use another --checkpoint-dir."
            )
        saved = Recipe(config=config, **start.notes["recipe"])
        if self.settings.get("seed", saved.seed) != saved.seed:
            raise UsageError(
                f"{start.path} has --seed {saved.seed}. Leave --seed out to resume it."
            )
        return replace(saved, **self.settings)


@dataclass
class Job:
    request: Request
    recipe: Recipe
    microbatches: int
    text: bytes
    folder: Path | None
    start: checkpoints.Checkpoint | None

    @property
    def first_step(self) -> int:
        return 1 if self.start is None else self.start.step + 1

    def run(self, report: Callable[[Progress], None]) -> Outcome:
        """On every rank. Rank 0 reports each step."""
        recipe, last = self.recipe, self.request.steps
        trainer = Trainer(
            recipe.config,
            self.request.layout,
            microbatches=self.microbatches,
            seed=recipe.seed,
            weight_decay=recipe.weight_decay,
            clip=recipe.clip,
            device=device(),
            dtype=DTYPES[recipe.dtype],
        )
        sequences = Sequences(self.text, recipe.config.positions, recipe.seed)
        position, losses = 0, []
        if self.start is not None:
            checkpoints.load(trainer, self.start)
            position, losses = self.start.notes["position"], list(self.start.notes["losses"])

        for step in range(self.first_step, last + 1):
            began = time.perf_counter()
            tokens, targets = sequences.batch(position, recipe.batch)
            loss = trainer.step(tokens, targets, recipe.lr_at(step)).item()
            if not math.isfinite(loss):  # and the last checkpoint stays a usable one
                return Outcome(losses, "", diverged=True)
            position += recipe.batch
            losses.append(loss)
            if dist.get_rank() == 0:
                report(Progress(step, loss, tokens.numel() / (time.perf_counter() - began)))
            if self.folder and (step == last or step % (self.request.save_every or 100) == 0):
                if not _has_finite_weights(trainer):  # this step's loss came before its update
                    return Outcome(losses, "", diverged=True)
                checkpoints.save(trainer, self.folder, step, self._notes(position, losses))
        try:
            return Outcome(losses, self._sample(trainer))
        except FloatingPointError:
            return Outcome(losses, "", diverged=True)

    def _notes(self, position: int, losses: list[float]) -> dict[str, Any]:
        data = self.request.data
        return {
            "recipe": {
                name: value for name, value in vars(self.recipe).items() if name != "config"
            },
            "text": fingerprint(self.text),
            "source": "this Python's help topics" if data is None else Path(data).name,
            "microbatches": self.microbatches,
            "position": position,
            "losses": losses,
        }

    def _sample(self, trainer: Trainer) -> str:
        if not self.request.sample:
            return ""
        prompt = list(self.text[:8])
        new = trainer.sample(prompt, self.request.sample, _TEMPERATURE, self.recipe.seed)
        text = bytes(token for token in prompt + new if token < VOCAB).decode(errors="replace")
        return "".join(c if c.isprintable() or c == "\n" else "·" for c in text)


def _has_finite_weights(trainer: Trainer) -> bool:
    """The same answer on every rank."""
    broken = torch.zeros((), device=trainer.device)
    for fragment in trainer.optimizer.fragments():
        broken += ~fragment.master.isfinite().all()
    dist.all_reduce(broken)
    return not broken
