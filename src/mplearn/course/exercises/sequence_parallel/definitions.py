"""Lesson 10's exercises."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import Shard

from mplearn.checking import Budget, Case
from mplearn.checking.comparing import Experiment, Setting, members_of
from mplearn.course.exercise import ELEMENT, GROUPS, Exercise, random_tensor
from mplearn.course.exercises import off_limits
from mplearn.course.exercises.costs import all_gather_bytes, largest_share, ring_all_reduce_bytes
from mplearn.course.exercises.sequence_parallel import advice, models
from mplearn.models import GatedMLP, GPTConfig, TransformerLayer

_IN_A_ROW = 16  # one whole input is needed for a moment anyway, so keeping it shows only in a stack


def _repair_naive_wrapper(answer: Any, setting: Setting) -> Iterator[Case]:
    batch, length, hidden, wide = 7, 29, 8, 257
    layer = TransformerLayer(GPTConfig(hidden=hidden, heads=2, mlp_hidden=wide))
    x = random_tensor(batch, length, hidden, setting=setting)
    experiment = Experiment(layer, answer, x, off_limits=off_limits.SEQUENCE_PARALLEL)
    weights = sum(p.numel() for p in layer.parameters())
    for members in GROUPS:
        n = len(members)
        gather = all_gather_bytes(length, batch * hidden, n)
        own_wide = batch * largest_share(length, n) * wide
        budget = Budget(
            forward_bytes=3 * gather,
            backward_bytes=3 * gather + ring_all_reduce_bytes(weights, n),
            peak_bytes=(4 * weights + 4 * own_wide + 24 * x.numel()) * ELEMENT,
        )
        yield experiment.run(members, setting, budget)


class _InARow(nn.Module):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(_IN_A_ROW):
            x = self.mlp(x).tanh()  # which saves its result: the very tensor that comes next
        return x


def _sequence_parallel_mlp(answer: Any, setting: Setting) -> Iterator[Case]:
    length, batch, features, hidden = 31, 5, 61, 7
    mlp, tokens = GatedMLP(features, hidden), Shard(0)
    x = random_tensor(length, batch, features, setting=setting)

    def shard(full: nn.Module, group: dist.ProcessGroup) -> nn.Module:
        return answer(full, group, length)

    def weights(n: int) -> int:
        return (3 * features + 2) * largest_share(hidden, n) + features

    experiment = Experiment(mlp, shard, x, tokens, tokens, off_limits=off_limits.SEQUENCE_PARALLEL)
    for members in GROUPS:
        n = len(members)
        gather = all_gather_bytes(length, batch * features, n)
        budget = Budget(
            forward_bytes=2 * gather,
            backward_bytes=3 * gather + ring_all_reduce_bytes(features, n),
            parameter_bytes=weights(n) * ELEMENT,
        )
        yield experiment.run(members, setting, budget)

    n = 4
    own_x = largest_share(length, n) * batch * features
    own_hidden = length * batch * largest_share(hidden, n)
    each = own_x + 5 * own_hidden + weights(n)
    budget = Budget(peak_bytes=(_IN_A_ROW * each + 8 * x.numel()) * ELEMENT)
    stack = Experiment(
        _InARow(mlp), lambda full, group: _InARow(shard(full.mlp, group)), x, tokens, tokens
    )
    yield stack.run(members_of(n), setting, budget, f" with {_IN_A_ROW} in a row")


def _norm_gradients(answer: Any, setting: Setting) -> Iterator[Case]:
    batch, length, hidden = 2, 7, 36
    model = models.NormedAttention(hidden, head_width=3)
    experiment = Experiment(
        model,
        partial(models.shard_all_but_the_norms, length=length),
        random_tensor(batch, length, hidden, setting=setting),
        after_backward=lambda share: answer(share, share.group),
    )
    in_norms = sum(p.numel() for name, p in model.named_parameters() if "norm" in name)
    own_calls = 4  # one for the row layer, two for the column layer, and one for the split
    for members in GROUPS:
        n = len(members)
        own_bytes = own_calls * all_gather_bytes(length, batch * hidden, n)
        budget = Budget(
            backward_calls=own_calls + 1,
            backward_bytes=own_bytes + ring_all_reduce_bytes(in_norms, n),
        )
        yield experiment.run(members, setting, budget)


EXERCISES = [
    Exercise(
        "repair_naive_wrapper", "SplitLayer", _repair_naive_wrapper, [advice.wrapper_mistake]
    ).with_hints(
        "The first piece is right, and the later ones are not. Which of the layer's four parts "
        "reads other tokens than the one that it is computing?",
        "Attention must see the whole sequence, and the MLP must not, for memory's sake. Every "
        "rank has all of x to begin with. Does the split have to come first?",
        "Run the attention half on the whole input, and split only for the MLP half. Then ask of "
        "each part whether the ranks do the same work in it or different work: only different "
        "work leaves terms of a gradient to be summed.",
    ),
    Exercise(
        "sequence_parallel_mlp", "SequenceParallelMLP", _sequence_parallel_mlp, [advice.mlp_mistake]
    ).with_hints(
        "Get the values right first, with `all_gather` and `reduce_scatter` along the tokens. "
        "Which parameter is whole on every rank, and yet meets only that rank's tokens?",
        "Gate and up must share one gather in forward and one in backward. If their pieces are "
        "joined into one matrix, a single product makes both.",
        "Write an autograd function that saves this rank's x and the joined weight. Its forward "
        "gathers and multiplies. Its backward gathers again for the weight's gradient, and "
        "reduce-scatters x's. Cut its result in two, gate it, multiply by down, reduce-scatter, "
        "and add a bias whose gradient is summed.",
    ),
    Exercise(
        "norm_gradients", "sum_norm_gradients", _norm_gradients, [advice.norm_mistake]
    ).with_hints(
        "For each of the five norms, write down the shape of its input on one rank. Is that the "
        "whole tensor, or a piece of it?",
        "A replicated parameter that meets a sharded tensor gets a partial gradient, whichever "
        "dimension is sharded. One that meets a replicated tensor gets the whole gradient.",
        "List the gradients of the norms between the split and the gather. Flatten and join them, "
        "all-reduce that one tensor over the group, cut it up again, and copy each part back.",
    ),
]
