"""The one-device references of lesson 11's exercises, and the modules that hold an answer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from mplearn.checking.report import InterfaceError
from mplearn.parallel.sequence import sequence_indices
from mplearn.parallel.shards import IGNORE_INDEX


class CausalAttention(nn.Module):
    """The options are for acting out mistakes.

    causal: whether there is a mask at all.
    places: where the mask takes each token to be.
    tiles: how often the key heads are first copied by `repeat`, which puts them in the wrong order.
    """

    def __init__(self, causal: bool = True, places: Tensor | None = None, tiles: int = 1) -> None:
        super().__init__()
        self.causal, self.places, self.tiles = causal, places, tiles

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.repeat(1, self.tiles, 1, 1) for x in (k, v))
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
        places = torch.arange(q.size(2)) if self.places is None else self.places
        allowed = places[:, None] >= places if self.causal else None
        return F.scaled_dot_product_attention(q, k, v, allowed)


class Calling(nn.Module):
    """Calls `function` with its inputs, and then `extras`."""

    def __init__(self, function: Callable[..., Tensor], *extras: Any) -> None:
        super().__init__()
        self.function, self.extras = function, extras

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs, *self.extras)


class NextTokenLoss(nn.Module):
    """A model of each token and its position alone, and its loss for labels that are not shifted.

    shift: "by one", or one of the mistakes "not at all", "with a wrap" and "after counting".
    """

    def __init__(self, vocab: int, length: int, width: int, shift: str = "by one") -> None:
        super().__init__()
        self.token, self.position = nn.Embedding(vocab, width), nn.Embedding(length, width)
        self.head, self.shift = nn.Linear(width, vocab), shift

    def logits(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.head(torch.tanh(self.token(tokens) + self.position(positions)))

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        logits = self.logits(tokens, torch.arange(tokens.size(1)))
        if self.shift == "after counting":
            total = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="sum")
            return total / (labels != IGNORE_INDEX).sum()
        targets = {
            "by one": F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX),
            "not at all": labels,
            "with a wrap": labels.roll(-1, 1),
        }
        return F.cross_entropy(logits.flatten(0, 1), targets[self.shift].flatten())


class ShardedLoss(nn.Module):
    """Hands an answer a model which, like one with ring attention, needs its own zigzag piece."""

    def __init__(self, answer: Any, full: NextTokenLoss, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.answer, self.group, self.logits = answer, group, full.logits
        self.token, self.position, self.head = full.token, full.position, full.head

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        rank, ranks, length = self.group.rank(), self.group.size(), tokens.size(1)
        # The last token has nothing to predict, so it may be dropped before the split.
        splits = [sequence_indices(s, rank, ranks, True) for s in (length, length - 1)]
        pieces = [tokens[:, split.to(tokens.device)] for split in splits]

        def model(piece: Tensor, positions: Tensor) -> Tensor:
            if not any(piece.equal(allowed) for allowed in pieces):
                raise InterfaceError(
                    f"`model` was given tokens of shape {list(piece.shape)} that are not this "
                    f"rank's zigzag piece, those at {splits[0].tolist()}. Split the whole sequence "
                    "with `group` and `zigzag=True`, and pass all of the piece.",
                    cause="wrong_shard",
                )
            if positions.shape not in (piece.shape, piece.shape[1:], (1, piece.size(1))):
                raise InterfaceError(
                    f"`model` was given {piece.size(1)} tokens a sequence, and positions of shape "
                    f"{list(positions.shape)}. Split the positions exactly as the tokens are split.",
                    cause="positions_not_split",
                )
            return self.logits(piece, positions)

        return self.answer(model, tokens, labels, self.group)

    def sum_gradients(self) -> None:
        for parameter in self.parameters():
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad, group=self.group)
