"""Read a sharded `DropoutMLP`'s masks off its output, to check what `compare` cannot see."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mplearn.checking import Finding
from mplearn.checking.comparing import Setting
from mplearn.checking.running.ranks import Observation, join
from mplearn.course.exercises.parallel_attention.models import DropoutMLP
from mplearn.launch import device

INNER_P, OUTER_P = 0.25, 0.125
_WIDTH, _TOKENS = 48, 256  # a width that 2, 3 and 4 ranks divide
_DEVIATIONS = 7  # a rate this far from p is no accident
_KEEP_BOTH = "Keep both dropouts where the whole MLP has them, each with its own probability."


@dataclass
class _Seen(Observation):
    next_draw: float = 0.0  # of torch's default generator, after the two steps


def probe(answer: Any, members: tuple[int, ...], setting: Setting) -> list[Finding]:
    """Two forward passes in training mode, with every rank's default generator seeded alike."""

    def on_rank() -> _Seen | None:
        if (group := join(members)) is None:
            return None
        torch.manual_seed(setting.seed)
        module = answer(_transparent_mlp().to(device()), group).train()
        x = torch.randn(2, _TOKENS // 2, _WIDTH, dtype=torch.float64).to(device())
        seen = _Seen(dist.get_rank())
        seen.output = torch.stack([module(x), module(x)]).detach().cpu().flatten(1, 2)
        seen.next_draw = torch.rand(()).item()
        return seen

    observed: Any
    observed, _, findings = setting.observe(on_rank, members)
    if findings:
        return findings
    faults = itertools.islice(_faults(observed), 1)
    return [Finding(kind, "dropout", members, said, advice) for kind, said, advice in faults]


def _transparent_mlp() -> DropoutMLP:
    """Every hidden feature is GELU(1) and goes to one output, where a bias of 1 is added."""
    mlp = DropoutMLP(_WIDTH, _WIDTH, INNER_P, OUTER_P).double()
    weights = {"up.weight": torch.zeros(_WIDTH, _WIDTH), "down.weight": torch.eye(_WIDTH)}
    mlp.load_state_dict(weights | dict.fromkeys(["up.bias", "down.bias"], torch.ones(_WIDTH)))
    return mlp


def _faults(observed: Sequence[_Seen]) -> Iterator[tuple[str, str, str]]:
    """Kinds, evidence and advice. Each test relies on those before it."""
    assert observed[0].output is not None
    y = observed[0].output * (1 - OUTER_P)  # [step, token, feature]
    hidden = F.gelu(y.new_ones(())) / (1 - INNER_P)
    outer, inner = y == 0, y.isclose(y.new_ones(()))  # dropped. The outer hides the inner
    if not (outer | inner | y.isclose(1 + hidden)).all():
        yield "wrong_output", "the output has values that no pair of masks gives.", _KEEP_BOTH
    for name, dropped, p in ("outer", outer.flatten(), OUTER_P), ("inner", inner[~outer], INNER_P):
        rate = dropped.double().mean().item()
        if abs(rate - p) > _DEVIATIONS * math.sqrt(p * (1 - p) / len(dropped)):
            yield "wrong_output", f"`{name}` drops {rate:.0%} where p is {p}.", _KEEP_BOTH

    pieces = zip(inner[0].chunk(len(observed), -1), outer[0].chunk(len(observed), -1))
    if any(_alike(*one, *other) for one, other in itertools.combinations(pieces, 2)):
        yield (
            "identical_masks",
            "the ranks use the same `inner` mask on different hidden features.",
            "The script seeds every rank's default generator alike, so a plain nn.Dropout will not "
            "do for a sharded tensor. It needs a stream that differs between the ranks.",
        )
    if outer[0].equal(outer[1]) or _alike(inner[0], outer[0], inner[1], outer[1]):
        yield (
            "identical_masks",
            "two forward passes use the same mask.",
            "A stream that is made or seeded in `forward` starts again at every step, so the same "
            "places are always dropped. Make it once, in `__init__`.",
        )
    if len({seen.next_draw for seen in observed}) > 1:
        yield (
            "replicas_differ",
            "the masks are right, but the ranks' default generators no longer agree.",
            "The training loop draws its batches from that generator, so the ranks would get "
            "different batches (lesson 04). Keep what differs by rank in a stream of its own.",
        )


def _alike(one: Tensor, one_hidden: Tensor, other: Tensor, other_hidden: Tensor) -> bool:
    return bool(((one == other) | one_hidden | other_hidden).all())
