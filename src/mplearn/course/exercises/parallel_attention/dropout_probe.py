"""Read a sharded `DropoutMLP`'s masks off its output, to check what `compare` cannot see."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mplearn.checking import Finding
from mplearn.checking.comparing import Setting
from mplearn.checking.report import UNKNOWN, Explanation
from mplearn.course.exercise import attempt
from mplearn.course.exercises.parallel_attention.models import DropoutMLP
from mplearn.launch import device

INNER_P, OUTER_P = 0.25, 0.125
_WIDTH, _TOKENS = 48, 256  # a width that 2, 3 and 4 ranks divide
_DEVIATIONS = 7  # a rate this far from p is no accident
_KEEP_BOTH = "Keep both dropouts where the whole MLP has them, each with its own probability."


def probe(answer: Any, members: tuple[int, ...], setting: Setting) -> list[Finding]:
    """Two forward passes in training mode, with every rank's default generator seeded alike."""

    def on_rank(group: dist.ProcessGroup) -> tuple[Tensor, float]:
        torch.manual_seed(setting.seed)
        module = answer(_transparent_mlp().to(device()), group).train()
        x = torch.randn(2, _TOKENS // 2, _WIDTH, dtype=torch.float64).to(device())
        outputs = torch.stack([module(x), module(x)]).detach().cpu().flatten(1, 2)
        return outputs, torch.rand(()).item()

    tried = attempt(on_rank, setting, members)
    if tried.findings:
        return tried.findings
    outputs, next_draws = zip(*tried.results)
    faults = itertools.islice(_faults(outputs[0], next_draws), 1)
    return [fault.at("dropout", members) for fault in faults]


def _transparent_mlp() -> DropoutMLP:
    """Every hidden feature is GELU(1) and goes to one output, where a bias of 1 is added."""
    mlp = DropoutMLP(_WIDTH, _WIDTH, INNER_P, OUTER_P).double()
    weights = {"up.weight": torch.zeros(_WIDTH, _WIDTH), "down.weight": torch.eye(_WIDTH)}
    mlp.load_state_dict(weights | dict.fromkeys(["up.bias", "down.bias"], torch.ones(_WIDTH)))
    return mlp


def _faults(output: Tensor, next_draws: Sequence[float]) -> Iterator[Explanation]:
    """`next_draws` are each rank's, from its default generator. Each test relies on those before."""
    y = output * (1 - OUTER_P)  # [step, token, feature]
    hidden = F.gelu(y.new_ones(())) / (1 - INNER_P)
    outer, inner = y == 0, y.isclose(y.new_ones(()))  # dropped. The outer hides the inner
    if not (outer | inner | y.isclose(1 + hidden)).all():
        yield Explanation(UNKNOWN, "the output has values that no pair of masks gives.", _KEEP_BOTH)
    for name, dropped, p in ("outer", outer.flatten(), OUTER_P), ("inner", inner[~outer], INNER_P):
        rate = dropped.double().mean().item()
        if abs(rate - p) > _DEVIATIONS * math.sqrt(p * (1 - p) / len(dropped)):
            cause = "dropout_wrong_probability" if rate else "dropout_missing"
            yield Explanation(cause, f"`{name}` drops {rate:.0%} where p is {p}.", _KEEP_BOTH)

    pieces = zip(inner[0].chunk(len(next_draws), -1), outer[0].chunk(len(next_draws), -1))
    if any(_alike(*one, *other) for one, other in itertools.combinations(pieces, 2)):
        yield Explanation(
            "dropout_same_on_shards",
            "the ranks use the same `inner` mask on different hidden features.",
            "The script seeds every rank's default generator alike, so a plain nn.Dropout will not "
            "do for a sharded tensor. It needs a stream that differs between the ranks.",
            "identical_masks",
        )
    if outer[0].equal(outer[1]) or _alike(inner[0], outer[0], inner[1], outer[1]):
        yield Explanation(
            "dropout_same_every_step",
            "two forward passes use the same mask.",
            "A stream that is made or seeded in `forward` starts again at every step, so the same "
            "places are always dropped. Make it once, in `__init__`.",
            "identical_masks",
        )
    if len(set(next_draws)) > 1:
        yield Explanation(
            "default_rng_differs_on_replicas",
            "the masks are right, but the ranks' default generators no longer agree.",
            "The training loop draws its batches from that generator, so the ranks would get "
            "different batches (lesson 04). Keep what differs by rank in a stream of its own.",
            "replicas_differ",
        )


def _alike(one: Tensor, one_hidden: Tensor, other: Tensor, other_hidden: Tensor) -> bool:
    return bool(((one == other) | one_hidden | other_hidden).all())
