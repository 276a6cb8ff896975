"""The global batch of each step. It depends only on the step's number."""

import json
from pathlib import Path

import torch
from torch import Tensor

IGNORED = -100  # the label of a token that has no target, which `F.cross_entropy` skips


def load_documents(file: Path | None) -> list[list[int]]:
    """The file has one JSON list of token ids on each line. With no file, the documents count."""
    if file is None:
        return [[(7 * i + j) % 101 for j in range(2 + 11 * i % 37)] for i in range(1000)]
    return [json.loads(line) for line in file.read_text().splitlines()]


def get_batch(documents: list[list[int]], step: int, batch: int, seq: int) -> tuple[Tensor, Tensor]:
    """Tokens and labels, both [batch, seq]. A row is one document, cut or padded. Steps start at 1.

    The labels are shifted already: `labels[i, j]` is the token that follows `tokens[i, j]`.
    """
    tokens, labels = torch.zeros(batch, seq, dtype=torch.long), torch.full((batch, seq), IGNORED)
    for row in range(batch):
        ids = torch.tensor(documents[((step - 1) * batch + row) % len(documents)][: seq + 1])
        tokens[row, : len(ids) - 1], labels[row, : len(ids) - 1] = ids[:-1], ids[1:]
    return tokens, labels
