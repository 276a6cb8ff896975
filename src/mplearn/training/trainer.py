"""One rank's part in training the transformer, under any layout."""

from __future__ import annotations

import itertools

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mplearn.config import TransformerConfig
from mplearn.errors import UsageError
from mplearn.layout import Layout
from mplearn.models import build_gpt
from mplearn.models.gpt import random_weights
from mplearn.models.weights import fill
from mplearn.parallel import take_shard
from mplearn.parallel.collectives import sum_over_ranks
from mplearn.parallel.data import DataParallel, ShardedOptimizer
from mplearn.parallel.shards import IGNORE_INDEX
from mplearn.training.sampling import continuation
from mplearn.training.sharding import make_groups, shard_model


class Trainer:
    """This rank's shard of the model and of AdamW. Every rank builds it, and calls it, together.

    A seed gives the same weights and, without dropout, the same losses under every layout.
    """

    def __init__(
        self,
        config: TransformerConfig,
        layout: Layout,
        *,
        microbatches: int = 1,
        seed: int = 0,
        weight_decay: float = 0.1,
        clip: float = 1.0,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        layout.check(config, batch=layout.dp, ranks=dist.get_world_size())
        self.config, self.layout, self.microbatches, self.clip = config, layout, microbatches, clip
        self.device = torch.device(device)
        self.groups = make_groups(layout, self.device)
        self.pipeline = build_gpt(
            config,
            lambda whole: shard_model(whole, layout, self.groups, microbatches, seed),
            device="meta",
            dtype=dtype,
        )

        def give_values(parameters: list[nn.Parameter]) -> None:
            for stage in self.pipeline.stages.values():
                fill(stage, random_weights(config, seed), self.device, only=set(parameters))

        self.model = DataParallel(
            self.pipeline,
            self.groups.replicas,
            zero=layout.zero,
            fill=None if self.device.type == "meta" else give_values,
        )
        undecayed = {"params": [p for p in self.model.parameters() if p.dim() == 1]}
        self.optimizer = ShardedOptimizer(
            self.model,
            torch.optim.AdamW,
            [undecayed | {"weight_decay": 0.0}],  # biases and norms
            betas=(0.9, 0.95),
            weight_decay=weight_decay,
        )

    def step(self, tokens: Tensor, targets: Tensor, lr: float) -> Tensor:
        """Train on one batch, [batch, positions], which every rank is given whole. Returns its loss."""
        if len(tokens) < self.layout.dp * self.microbatches:
            raise UsageError(
                f"A batch of {len(tokens)} is too small for {self.microbatches} microbatches on each "
                f"of {self.layout.dp} replicas. Use a larger batch, or fewer microbatches."
            )
        total = _count(targets)
        # By the rank in the data group. By global rank, one replica's ranks would get different data.
        tokens, targets = (take_shard(x, 0, self.groups.data) for x in (tokens, targets))
        with self.model.synchronized(_count(targets), self.microbatches, total=total) as weight:
            loss = self.pipeline.step(tokens.to(self.device), targets.to(self.device))
        if self.clip:
            self.optimizer.clip_grad_norm_(self.clip)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        return sum_over_ranks(loss * weight, self.groups.data)

    def sample(self, prompt: list[int], count: int, temperature: float, seed: int = 0) -> list[int]:
        """`count` more tokens, the same on every rank."""
        tokens = continuation(
            self.model, self.layout, self.groups, prompt, self.device, temperature, seed
        )
        self.model.eval()
        sample = list(itertools.islice(tokens, count))
        self.model.train()
        return sample


def _count(targets: Tensor) -> int:
    return targets.numel() if targets.is_meta else int((targets != IGNORE_INDEX).sum())
