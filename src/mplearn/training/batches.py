"""Batches of a text that do not depend on the layout."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from mplearn.parallel import RandomStream


class Sequences:
    """The text cut into sequences of `length`, endlessly. Each epoch has new cuts and a new order.

    A batch is named by its position among them. So that one number is all that a checkpoint needs.
    """

    def __init__(self, text: bytes, length: int, seed: int) -> None:
        self.count = (len(text) - 1) // length  # in an epoch
        self._text, self._length, self._seed = text, length, seed

    def batch(self, position: int, size: int) -> tuple[Tensor, Tensor]:
        """Tokens and targets, each [size, length]. A target is the token that follows."""
        rows = []
        for epoch, place in (divmod(i, self.count) for i in range(position, position + size)):
            shift, order = _shuffle(self._seed, epoch, self.count, self._length)
            start = shift + order[place] * self._length
            window = self._text[start : start + self._length + 1]
            wrapped = self._text[: self._length + 1 - len(window)]  # the last runs into the start
            rows.append(list(window + wrapped))
        windows = torch.tensor(rows, device="cpu")
        return windows[:, :-1], windows[:, 1:]


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, count: int, length: int) -> tuple[int, list[int]]:
    generator = torch.Generator().manual_seed(RandomStream(seed, "epoch", epoch).next_seed())
    shift = int(torch.randint(length, (), generator=generator, device="cpu"))
    return shift, torch.randperm(count, generator=generator, device="cpu").tolist()
