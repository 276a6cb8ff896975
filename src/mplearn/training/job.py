"""A training run is checked and prepared in one process. That needs no torch, so refusals are quick."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from mplearn.config import TransformerConfig
from mplearn.datasets.decoding import read_text
from mplearn.datasets.text import default_text, fingerprint
from mplearn.errors import UsageError
from mplearn.layout import Layout, check_whole
from mplearn.training import checkpoints
from mplearn.training.recipe import Recipe, choose_model, describe

MOST_SAMPLED = 100_000  # tokens. Each takes a forward pass


class Progress(NamedTuple):
    step: int
    loss: float
    tokens_per_second: float


@dataclass(frozen=True)
class Outcome:
    losses: list[float]  # of every step from the first, also those before a resume
    sample: str  # what the model then writes
    diverged: bool = False  # whether it stopped because the next loss was not finite


class Corpus(NamedTuple):
    text: bytes  # as UTF-8
    encoding: str = "utf-8"  # of its file
    is_guess: bool = False


@dataclass(kw_only=True)
class TrainingOptions:
    """What was asked for. `None`, or a key left out, means the checkpoint's value or the default."""

    layout: Layout
    steps: int
    model: str | TransformerConfig | None = None
    sizes: dict[str, Any] = field(default_factory=dict)  # changes to the model
    settings: dict[str, Any] = field(default_factory=dict)  # the rest of the `Recipe`
    microbatches: int | None = None
    data: str | os.PathLike[str] | None = None
    encoding: str | None = None
    checkpoint_dir: str | os.PathLike[str] | None = None
    save_every: int | None = None
    resume: bool = False
    sample: int = 0

    @contextlib.contextmanager
    def prepared(self, ranks: int | None = None) -> Iterator[Job]:
        """Check everything, and keep other runs out of the checkpoint folder meanwhile."""
        check_whole("--steps", self.steps, 1)
        check_whole("--sample", self.sample, 0, MOST_SAMPLED)
        Recipe(config=choose_model(self.model or "tiny", {}), **self.settings)  # on a resume too
        if self.encoding is not None and self.data is None:
            raise UsageError("--encoding is that of a text file. Name the file with --data.")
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
        if start is None:
            recipe = Recipe(config=choose_model(self.model or "tiny", self.sizes), **self.settings)
        else:
            recipe = self._resumed_recipe(start)
        self.layout.check(recipe.config, recipe.batch, ranks)
        asked = self.microbatches
        if asked is None and start is not None and start.layout == self.layout:
            saved = start.notes.get("microbatches")  # they decide dropout's masks
            asked = saved and min(saved, recipe.batch // self.layout.dp)
        microbatches = recipe.microbatches(self.layout, asked)
        corpus = self._corpus(self.encoding) if start is None else self._resumed_corpus(start)
        if len(corpus.text) <= (length := recipe.config.positions):
            raise UsageError(
                f"The text has {len(corpus.text)} bytes, and one sequence with its targets takes "
                f"{length + 1}. Use a longer text, or a smaller --seq."
            )
        return Job(self, recipe, microbatches, corpus, folder, start)

    def _corpus(self, encoding: str | None) -> Corpus:
        if self.data is None:
            return Corpus(default_text())
        text, encoding, is_guess = read_text(self.data, encoding)
        return Corpus(text.encode(), encoding, is_guess)

    def _resumed_corpus(self, start: checkpoints.Checkpoint) -> Corpus:
        """The text that the run was trained on, even if another encoding would be guessed now."""
        # Format 1 names no encoding. What had no byte order mark was one of these.
        saved = [start.notes["encoding"]] if "encoding" in start.notes else ["utf-8", "cp1252"]
        for encoding in saved if self.encoding is None else ():
            with contextlib.suppress(UsageError):
                if fingerprint((corpus := self._corpus(encoding)).text) == start.notes["text"]:
                    return corpus
        if fingerprint((corpus := self._corpus(self.encoding)).text) != start.notes["text"]:
            same = "--data and --encoding" if self.encoding else "--data"
            raise UsageError(
                f"{start.path} was trained on another text ({start.notes.get('source')}). Give the "
                f"same {same}, or use another --checkpoint-dir."
            )
        return corpus

    def _resumed_recipe(self, start: checkpoints.Checkpoint) -> Recipe:
        if not {"recipe", "text", "position", "losses"} <= start.notes.keys():
            raise UsageError(
                f"{start.path} was not saved by mplearn train, which cannot resume it."
            )
        config = choose_model(self.model or start.config, self.sizes)
        for name in ("family", *asdict(config)):
            if (value := getattr(config, name)) != (old := getattr(start.config, name)):
                flag = f"--model {self.model}" if isinstance(self.model, str) else "--model"
                raise UsageError(
                    f"{start.path} holds a {describe(start.config)}, with {name}={old}, not {value}. "
                    f"Leave out {flag} and the size flags to resume it, or use another "
                    "--checkpoint-dir."
                )
        saved = Recipe(config=config, **start.notes["recipe"])
        if self.settings.get("seed", saved.seed) != saved.seed:
            raise UsageError(
                f"{start.path} has --seed {saved.seed}. Leave --seed out to resume it."
            )
        return replace(saved, **self.settings)


@dataclass
class Job:
    options: TrainingOptions
    recipe: Recipe
    microbatches: int
    corpus: Corpus
    folder: Path | None
    start: checkpoints.Checkpoint | None

    @property
    def first_step(self) -> int:
        return 1 if self.start is None else self.start.step + 1

    def notes(self, position: int, losses: list[float]) -> dict[str, Any]:
        """What a resume needs, beside the trainer's state."""
        data = self.options.data
        return {
            "recipe": {k: v for k, v in vars(self.recipe).items() if k != "config"},
            "text": fingerprint(self.corpus.text),
            "source": "this Python's help topics" if data is None else Path(data).name,
            "encoding": self.corpus.encoding,
            "microbatches": self.microbatches,
            "position": position,
            "losses": losses,
        }
