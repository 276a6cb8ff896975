"""Text as bytes to train on, and batches of it that do not depend on the layout."""

from __future__ import annotations

import functools
import hashlib
import os
import re

import torch
from torch import Tensor

from mplearn.datasets import decoding
from mplearn.errors import UsageError
from mplearn.parallel import RandomStream

VOCAB = 256  # a token is one byte of UTF-8


def default_text() -> bytes:
    """Python's own help topics, without the rules and padding of their tables."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UsageError("This Python has no pydoc_data. Name a text file with --data.") from None
    text = "\n".join(topics[name] for name in sorted(topics))
    text = re.sub(r"[-=+*~]{4,}|\|", "", text)
    return re.sub(r" *\n\s*", "\n", re.sub(" +", " ", text)).encode()


def read_text(path: str | os.PathLike[str]) -> bytes:  # the former interface
    return decoding.read_text(path).text.encode()


def fingerprint(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()


class Sequences:
    """The text cut into sequences of `length`, endlessly. Each epoch has new cuts and a new order.

    A batch is named by its position among them. So that one number is all that a checkpoint needs.
    """

    def __init__(self, text: bytes, length: int, seed: int) -> None:
        self.count = (len(text) - 1) // length  # in an epoch
        if self.count < 1:
            raise UsageError(
                f"The text has {len(text)} bytes, and one sequence with its targets takes "
                f"{length + 1}. Use a longer text, or a smaller --seq."
            )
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
