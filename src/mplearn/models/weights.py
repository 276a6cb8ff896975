"""Give a model that has only shapes its values, reading no more of each weight than a rank keeps."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from mplearn.models.config import GPTConfig
from mplearn.parallel.dropout import RandomStream
from mplearn.parallel.modules import ShardSpec, shard_specs_in

TOKEN_EMBEDDING = "embedding.token.weight"

# Takes a parameter's name in the whole GPT, a dimension and a range, and gives that part of it.
Source = Callable[[str, int, range], Tensor]

_BLOCK = 2**16  # about how many random numbers are drawn at a time


@torch.no_grad()
def fill(
    gpt: Any, source: Source, device: torch.device, only: Collection[Tensor] | None = None
) -> None:
    specs = shard_specs_in(gpt)
    for name, parameter in gpt.named_parameters():
        is_filled = not parameter.is_meta  # through a tie
        if is_filled or (only is not None and parameter not in only):
            continue
        if name == "head.weight" and gpt.config.tied:
            name = TOKEN_EMBEDDING
        ((dim, ranges, _),) = specs.get(
            parameter, [ShardSpec(0, (range(parameter.size(0)),), None)]
        )
        values = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        for place, part in zip(values.split([*map(len, ranges)], dim), ranges):
            place.copy_(source(name, dim, part))
        # The parameter stays the same object, so ties survive.
        torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))


def whole_shapes(config: GPTConfig) -> Callable[[str], tuple[int, ...]]:
    """The shape of each of a GPT's parameters, by its name."""
    h, wide = config.hidden, config.mlp_hidden or 4 * config.hidden
    qkv = h + 2 * (config.key_heads or config.heads) * (h // config.heads)
    matrices = {"qkv": (qkv, h), "out": (h, h), "up": (wide, h), "down": (h, wide)}
    matrices |= {"token": (config.vocab, h), "head": (config.vocab, h)}
    matrices |= {"position": (config.positions, h)}

    def shape_of(name: str) -> tuple[int, ...]:
        layer, kind = name.split(".")[-2:]
        shape = matrices.get(layer, (h,))  # the rest are norms
        return shape if kind == "weight" else shape[:1]

    return shape_of


def random_weights(config: GPTConfig, seed: int) -> Source:
    """GPT-2's initialisation. Each block of rows has its own seed, so any part can be drawn alone."""
    shape_of = whole_shapes(config)

    def draw(name: str, dim: int, part: range) -> Tensor:
        if len(shape := shape_of(name)) == 1:
            return torch.full([len(part)], float(name.endswith("weight")), device="cpu")
        # Each layer adds two terms to the residual stream, and their sum should stay small.
        adds_to_residual = name.endswith(("out.weight", "down.weight"))
        spread = 0.02 / math.sqrt(2 * config.layers if adds_to_residual else 1)
        rows, columns = (part, range(shape[1])) if dim == 0 else (range(shape[0]), part)
        values = torch.empty(len(rows), len(columns), dtype=torch.float32, device="cpu")
        height = min(shape[0], math.ceil(_BLOCK / shape[1]))
        for top in range(rows.start - rows.start % height, rows.stop, height):
            generator = torch.Generator().manual_seed(RandomStream(seed, name, top).next_seed())
            block = values.new_empty(height, shape[1]).normal_(0, spread, generator=generator)
            first, last = max(top, rows.start), min(top + height, rows.stop)
            wanted = block[first - top : last - top, columns.start : columns.stop]
            values[first - rows.start : last - rows.start] = wanted
        return values

    return draw
