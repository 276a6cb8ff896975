"""The model and the data of one check, and what one device does with them."""

from __future__ import annotations

import copy
import functools
import json
import random
import runpy
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mplearn.course.project.milestones import STEPS, LaunchPlan
from mplearn.course.project.sources import solution_folder

IGNORED = -100
_LEARNING_RATE = 0.01


@functools.cache
def given(name: str) -> Any:
    """A file of the hand-out. It is not imported, since the learner's has the same name."""
    return SimpleNamespace(**runpy.run_path(str(solution_folder() / f"{name}.py")))


class TinyWorkload:
    """Its files are written in `folder`."""

    def __init__(self, launch: LaunchPlan, seed: int, folder: Path) -> None:
        self.launch, self.folder = launch, folder
        self.config = given("model").Config(
            vocab_size=launch.vocab,
            num_hidden_layers=launch.layers,
            tie_word_embeddings=launch.is_tied,
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self._model = given("model").Llama(self.config).float()
            for parameter in self._model.parameters():  # no ones, so that every value has one place
                width = parameter.size(-1) ** -0.5
                parameter.data.normal_(*((0, width) if parameter.dim() > 1 else (1, 0.2)))
        self._documents = _documents(launch, random.Random(seed))
        given("model").save_model(folder / "model", self.config, self._model.state_dict())
        (folder / "data.jsonl").write_text("\n".join(map(json.dumps, self._documents)))

    def model(self) -> Any:
        return copy.deepcopy(self._model)

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        return given("data").get_batch(self._documents, step, self.launch.batch, self.launch.seq)

    @property
    def sizes(self) -> list[str]:
        """The flags that a learner can repeat without these files."""
        clip = ["--clip", str(self.max_norm)] if self.max_norm else []
        return ["--batch", str(self.launch.batch), "--seq", str(self.launch.seq), *clip]

    def flags(self, steps: int) -> list[object]:
        files = ["--model", self.folder / "model", "--data", self.folder / "data.jsonl"]
        return [*files, *self.sizes, "--lr", _LEARNING_RATE, "--steps", steps]

    @functools.cached_property
    def max_norm(self) -> float:
        """Only the second step is clipped, since clipping would hide a gradient's wrong scale."""
        if not self.launch.clips:
            return 0.0
        self.loss(model := self.model(), 1).backward()
        return round(
            1.1 * float(torch.nn.utils.get_total_norm(p.grad for p in model.parameters())), 2
        )

    def loss(self, model: Any, step: int) -> Tensor:
        tokens, labels = self.batch(step)
        return F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())

    def train(
        self, batches: Iterable[int], before_step: Callable[[int, Any, Any], object] | None = None
    ) -> tuple[list[float], Any]:
        """The losses and the model. `before_step(step, model, optimizer)` may plant a mistake."""
        model, losses = self.model(), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE)
        for step, batch in enumerate(batches, 1):
            if before_step:
                before_step(step, model, optimizer)
            optimizer.zero_grad()
            (loss := self.loss(model, batch)).backward()
            if self.max_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), self.max_norm)
            optimizer.step()
            losses.append(loss.item())
        return losses, model


def _documents(launch: LaunchPlan, chance: random.Random) -> list[list[int]]:
    """Each step's rows have different numbers of targets."""
    targets = []
    for step in range(1, STEPS + 1):
        counts = [launch.seq, *chance.sample(range(2, launch.seq), launch.batch - 1)]
        if step == 1 and launch.has_empty_row:
            counts[1] = 0
        if step == 2 and launch.clips:  # a mean over few tokens has a large gradient
            counts = [1 + row % 2 for row in range(launch.batch)]
        targets += counts
    documents = [chance.choices(range(launch.vocab), k=number + 1) for number in targets]
    documents[0][1:3] = 0, launch.vocab - 1  # the two ends of the vocabulary
    # Later steps see earlier batches again, so that their losses depend strongly on Adam's state.
    return documents + 3 * documents[launch.batch :]
