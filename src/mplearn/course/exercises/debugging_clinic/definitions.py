"""Lesson 16's exercises: six repairs, whose ids, statements and first hints name no fault."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import Shard

from mplearn.checking import Budget, Case, Finding, OnRank
from mplearn.checking.comparing import Experiment, Setting
from mplearn.checking.report import Explanation
from mplearn.course.advice import Advice, used_a_calls_result
from mplearn.course.exercise import ELEMENT, GROUPS, Exercise, FunctionCase, random_tensor
from mplearn.course.exercises import off_limits
from mplearn.course.exercises.costs import (
    all_gather_bytes,
    largest_share,
    ring_all_reduce_bytes,
    tp_budget,
)
from mplearn.course.exercises.debugging_clinic import models

_TOKENS, _FEATURES = 7, 5
_ROWS, _BATCH = (13, 6, 9, 16), 4  # by member, and the batch in `column_means`
_LAYERS, _LR = 7, 0.01


def _column_means(answer: Any, setting: Setting) -> Iterator[Case]:
    for members in GROUPS:
        n, rows = len(members), _ROWS[: len(members)]
        whole = random_tensor(sum(rows), _FEATURES, setting=setting)
        pieces = whole.split(list(rows))
        shortest = _BATCH * math.ceil(min(rows) / _BATCH)
        suspects = {
            Explanation(
                "mean_of_rank_means",
                "it is the mean of the ranks' own means.",
                "The ranks have different numbers of rows. Sum the rows and their count, then divide.",
            ): [torch.stack([piece.mean(0) for piece in pieces]).mean(0)] * n,
            Explanation(
                "remainder_dropped",
                "the longer ranks' last batches are left out.",
                "Stopping with the shortest rank ends the hang, but every row must count.",
            ): [torch.cat([piece[:shortest] for piece in pieces]).mean(0)] * n,
            Explanation(
                "local_result",
                "each rank has the mean of its own rows.",
                "The ranks' sums must still be added.",
            ): [piece.mean(0) for piece in pieces],
        }
        calls = math.ceil(max(rows) / _BATCH) + 1
        budget = Budget(forward_bytes=calls * ring_all_reduce_bytes(_FEATURES + 1, n))
        expected = [whole.mean(0)] * n
        yield FunctionCase(answer, members, pieces, expected, budget, suspects).run(setting)


def _average(answer: Any, setting: Setting) -> Iterator[Case]:
    for members in GROUPS:
        n = len(members)
        terms = random_tensor(n, 23, setting=setting)
        budget = Budget(forward_bytes=ring_all_reduce_bytes(terms.shape[1], n))
        case = FunctionCase(answer, members, [*terms], [terms.mean(0)] * n, budget)
        # On real processes a race may be won by luck. The simulator sees it every time.
        simulated = case.run(setting.simulated())
        yield simulated if simulated.findings or setting.backend == "sim" else case.run(setting)


def _gather_features(answer: Any, setting: Setting) -> Iterator[Case]:
    size = 13
    experiment = Experiment(
        nn.Linear(size, _FEATURES),
        lambda full, group: models.GatherThenLinear(answer, full, group),
        random_tensor(_TOKENS, size, setting=setting),
        input=Shard(-1),
        off_limits=off_limits.COLLECTIVES,
    )
    for members in GROUPS:
        gathered = all_gather_bytes(size, _TOKENS, len(members))
        yield experiment.run(members, setting, Budget(forward_bytes=gathered, backward_bytes=0))


def _swiglu(answer: Any, setting: Setting) -> Iterator[Case]:
    x = random_tensor(_TOKENS, _FEATURES, setting=setting)
    # The code as it is handed out runs only where the ranks divide the hidden width.
    for members, hidden in zip(GROUPS, (12, 13, 14, 13)):
        n = len(members)
        budget = tp_budget(n, x.numel(), x.numel(), 3 * _FEATURES * largest_share(hidden, n))
        experiment = Experiment(
            models.FusedSwiGLU(_FEATURES, hidden), answer, x, off_limits=off_limits.LAYERS
        )
        yield experiment.run(members, setting, budget)


def _load_stage(answer: Any, setting: Setting) -> Iterator[Case]:
    x = random_tensor(_TOKENS, _FEATURES, setting=setting)
    experiment = Experiment(
        models.LayersWithLoss(*(nn.Linear(_FEATURES, _FEATURES) for _ in range(_LAYERS))),
        lambda full, group: models.LoadedStage(answer, full, group),
        x,
        input=OnRank(0),
        output=OnRank(-1),
        step=lambda stage, given: stage.step(given, x.shape),
    )
    for members in GROUPS:
        held = largest_share(_LAYERS, len(members)) * (_FEATURES + 1) * _FEATURES * ELEMENT
        yield experiment.run(members, setting, Budget(parameter_bytes=held))


def _layers_left_out(case: Case, lead: Finding) -> Iterator[Advice]:
    if lead.kind == "unowned_parameter" and lead.cause != "layers_numbered_per_stage":
        yield Advice(
            "No stage has loaded this layer. The stages differ in length, so a stage starts where the "
            "ones before it end."
        )


def _sharded_sgd(answer: Any, setting: Setting) -> Iterator[Case]:
    def with_optimizer(model: Any, group: Any) -> nn.Module:
        model.optimizer = answer(model.parameters(), _LR, group)  # so that its state is weighed
        return model

    model = nn.Sequential(nn.Linear(_FEATURES, 13), nn.Tanh(), nn.Linear(13, 7))
    experiment = Experiment(
        model,
        with_optimizer,
        random_tensor(11, _FEATURES, setting=setting),
        input=Shard(0),
        output=Shard(0),
        off_limits=off_limits.DATA_PARALLEL,
        optimizer=lambda module: module.optimizer,
        steps=3,
        reference_optimizer=lambda module: torch.optim.SGD(module.parameters(), _LR, momentum=0.9),
    )
    whole = sum(p.numel() for p in model.parameters())
    for members in GROUPS:
        n = len(members)
        share = sum(largest_share(len(p), n) * p[0].numel() for p in model.parameters())
        budget = Budget(
            step_bytes=2 * (n - 1) * share * ELEMENT,
            parameter_bytes=(whole + 2 * share) * ELEMENT,
            kinds=("reduce_scatter", "all_gather"),
        )
        yield experiment.run(members, setting, budget)


_blind = partial(Exercise, is_blind=True)

EXERCISES = [
    _blind("clinic_1", "column_means", _column_means, [used_a_calls_result]).with_hints(
        "Run it with `mplearn.run` on 2 ranks, with inputs as unlike as the statement allows.",
        "Count the collectives that each rank makes. What does that count depend on?",
        "Every rank must make the same calls, however many rows it has. Add up your own batches "
        "first, and communicate after the loop.",
    ),
    _blind("clinic_2", "average", _average, [used_a_calls_result]).with_hints(
        "Run it with `mplearn.run`, and read all that comes back, not only the results.",
        "Between an asynchronous call and its `wait()`, who owns the buffer?",
        "Touch a bucket only before its all-reduce starts, or after the wait for it. Every handle "
        "needs its wait.",
    ),
    _blind("clinic_3", "gather_features", _gather_features).with_hints(
        "What is too tidy about the test that it passed? Make each such thing awkward, and compare "
        "with one device.",
        "Forward is right. For 13 features on 3 ranks, write down where each piece starts.",
        "A rank's piece of the gradient starts where the pieces of the ranks before it end.",
    ),
    _blind("clinic_4", "ShardedSwiGLU", _swiglu).with_hints(
        "Shrink it to 2 ranks and 2 hidden features, and find the first tensor that differs.",
        "Which rows of `gate_up` does rank 0 hold, and which of them does it take for the gate?",
        "Cut the matrix into its gate half and its up half. Take this rank's shard of each, and "
        "join the two.",
    ),
    _blind("clinic_5", "load_stage", _load_stage, [_layers_left_out]).with_hints(
        "Give it a tiny checkpoint with numbers that you can recognise, and print what comes back.",
        "Print the keys of `stage.state_dict()` on each rank, beside the checkpoint's.",
        "Find the number of this rank's first layer in the whole model. Then either name the "
        "stage's layers from that number on, or renumber the checkpoint's keys.",
    ),
    _blind("clinic_6", "ShardedSGD", _sharded_sgd).with_hints(
        "What did its test stop short of? Compare with `torch.optim.SGD` on one device.",
        "Step 1 is right and step 2 is not. What must step 1 leave behind for step 2?",
        "`master = ...` gives a local name to a new tensor, and `self.masters` keeps the old one. "
        "Update the kept tensor in place.",
    ),
]
