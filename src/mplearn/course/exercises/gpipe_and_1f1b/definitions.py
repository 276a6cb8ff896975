"""Lesson 08's exercises."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mplearn.checking import Budget, Case, OnRank
from mplearn.checking.comparing import Experiment, Setting, members_of
from mplearn.checking.report import InterfaceError
from mplearn.course.exercise import ELEMENT, GROUPS, Exercise, attempt
from mplearn.course.exercises import off_limits
from mplearn.course.exercises.gpipe_and_1f1b import advice, models
from mplearn.course.exercises.gpipe_and_1f1b.models import OnThisRank, StageActions, Weighting
from mplearn.course.exercises.gpipe_and_1f1b.order import HELD, ORDER, ObservedOrder
from mplearn.launch import device
from mplearn.parallel.shards import IGNORE_INDEX
from mplearn.wording import format_list

_SEQUENCE = 6


@dataclass
class _PipelineCase:
    """One batch through a pipeline. `step` takes an `OnThisRank`, the tokens and the targets."""

    step: Callable[..., Tensor | None]
    members: tuple[int, ...]
    sizes: Sequence[int]  # of the microbatches
    setting: Setting
    lengths: Sequence[int] = ()  # of the sequences, before padding. Without them a row is one token
    after_backward: Callable[[Any], object] | None = None  # only a tied model has one

    def values(self, weighting: Weighting | None = None, **limits: Any) -> Case:
        p, m = len(self.members), len(self.sizes)
        experiment = Experiment(
            models.StagedModel(p, self.sizes, self.after_backward is not None, weighting),
            OnThisRank,
            self._batch(),
            input=[OnRank(0), OnRank(p - 1)],
            output=OnRank(p - 1),
            step=self.step,
            after_backward=self.after_backward,
            off_limits=off_limits.PIPELINES,
        )
        case = experiment.run(self.members, self.setting, Budget(**limits))
        # Transfers made by hand are outside autograd, so the trace takes them all for forward.
        costs = [row for row in case.costs if row[0] == "sent backward" and self.after_backward]
        return replace(case, label=f"{case.label} (m = {m})", costs=costs)

    def with_order(self, case: Case, batches_block: bool, most_held: Sequence[int] = ()) -> Case:
        """Run it again, and grade the order of a case whose values are right."""
        if case.findings:
            return case
        tried = attempt(self._logged, self.setting.simulated(), self.members)  # in the same order
        if tried.findings:
            return replace(case, findings=tried.findings)
        rows = [
            ObservedOrder.row(log, tried.trace[r]) for r, log in zip(self.members, tried.results)
        ]
        order = ObservedOrder(self.members, rows, len(self.sizes), batches_block)
        if miscounted := order.miscounted():
            return replace(case, findings=[miscounted])
        limit = 3 * (len(self.sizes) + len(self.members) - 1)
        faults = order.too_many_held(most_held), order.too_slow(limit)
        held = format_list([str(number) for number in order.held()])
        costs = [(ORDER, f"{order.makespan()} (budget {limit})"), (HELD, f"{held}, by rank")]
        return replace(case, findings=[*filter(None, faults)], costs=costs)

    def _logged(self, group: dist.ProcessGroup) -> list[tuple[str, int]]:
        torch.set_default_dtype(torch.float64)
        here = OnThisRank(models.StagedModel(len(self.members), self.sizes).to(device()), group)
        here.stage.log = []
        tokens, targets = (part.to(device()) for part in self._batch())
        self.step(here, tokens if here.is_first else None, targets if here.is_last else None)
        return here.stage.log

    def _batch(self) -> tuple[Tensor, Tensor]:
        shape = (sum(self.sizes), _SEQUENCE) if self.lengths else (sum(self.sizes),)
        generator = torch.Generator().manual_seed(self.setting.seed + 1)
        tokens, targets = (
            torch.randint(models.VOCAB, shape, generator=generator) for _ in range(2)
        )
        for row, length in enumerate(self.lengths):
            targets[row, length:] = IGNORE_INDEX
        return tokens, targets


def _gpipe_on_a_rank(answer: Any, here: OnThisRank, x: Any, targets: Any) -> Tensor | None:
    loss = answer(here.stage, x, targets, list(here.sizes), here.group)
    if here.is_last and not isinstance(loss, Tensor | float):
        raise InterfaceError(f"The last rank must return the batch's loss, not {loss!r:.60}.")
    return torch.as_tensor(loss) if here.is_last else None


def _gpipe_step(answer: Any, setting: Setting) -> Iterator[Case]:
    groups = (*GROUPS[:-1], members_of(1), GROUPS[-1])
    splits = ([4, 3, 3, 1], [2, 2, 2], [5, 2], [3, 1], [1, 2, 3, 2, 1])
    for members, sizes in zip(groups, splits):
        job = _PipelineCase(partial(_gpipe_on_a_rank, answer), members, sizes, setting)
        case = advice.with_its_weighting(job.values(kinds=("send", "recv")), job.values)
        yield job.with_order(case, batches_block=False)


def _ordered_by(answer: Any, here: OnThisRank, x: Any, targets: Any) -> Tensor | None:
    worker = StageActions(here, x, targets)
    answer(worker, here.rank, here.ranks, len(here.sizes))
    return models.finish(worker)


def _one_f_one_b_order(answer: Any, setting: Setting) -> Iterator[Case]:
    for p, m in (3, 5), (2, 3), (4, 6), (4, 2), (3, 1), (1, 2):
        job = _PipelineCase(partial(_ordered_by, answer), members_of(p), range(1, m + 1), setting)
        most_held = [min(p - r, m) for r in range(p)]
        yield job.with_order(job.values(), batches_block=True, most_held=most_held)


def _plain_gpipe(here: OnThisRank, x: Any, targets: Any) -> Tensor | None:
    return models.in_gpipe_order(StageActions(here, x, targets), len(here.sizes))


def _after_backward(answer: Any, here: OnThisRank) -> None:
    end = here.stage.embedding if here.is_first else here.stage.head
    answer(None if end is None else end.weight, here.group)


def _tied_embeddings(answer: Any, setting: Setting) -> Iterator[Case]:
    for members in (*GROUPS[:-1], members_of(1), GROUPS[-1]):
        job = _PipelineCase(
            _plain_gpipe, members, [5, 4], setting, (), partial(_after_backward, answer)
        )
        yield job.values(backward_bytes=models.VOCAB * models.WIDTH * ELEMENT)


def _weighted_by(answer: Any, here: OnThisRank, x: Any, targets: Any) -> Tensor | None:
    def share(logits: Tensor, parts: list[Tensor], i: int) -> Tensor:
        loss = answer(logits, list(parts), i)
        if not isinstance(loss, Tensor) or loss.dim() or not loss.requires_grad:
            raise InterfaceError(f"Return a scalar that backward can start from, not {loss!r:.60}.")
        return loss

    return models.in_gpipe_order(
        StageActions(here, x, targets, (_SEQUENCE,), share), len(here.sizes)
    )


def _repair_loss_scale(answer: Any, setting: Setting) -> Iterator[Case]:
    for p, sizes, lengths in (
        (3, [2, 2, 2, 1], [6, 5, 1, 2, 6, 2, 3]),
        (2, [3, 2], [6] * 5),
        (3, [2, 1, 2], [4, 6, 0, 1, 2]),  # one microbatch is all padding
    ):
        job = _PipelineCase(partial(_weighted_by, answer), members_of(p), sizes, setting, lengths)
        yield advice.with_its_weighting(job.values(), job.values)


EXERCISES = [
    Exercise(
        "gpipe_step",
        "gpipe_step",
        _gpipe_step,
        [
            advice.everybody_sends_first("Finish every forward before the first backward."),
            advice.no_gradient_to_send,
            advice.gradients_do_not_add_up,
        ],
    ).with_hints(
        "There are two loops over the microbatches. What must the first keep, so that the "
        "second can go backward and has something to send?",
        "A buffer's shape depends on the microbatch and on the boundary. The microbatches are "
        "unequal, so what does each one's loss count for? And `src` and `dst` are world ranks.",
        "Forward: take a piece of x, or receive one and make it require a gradient. Run the "
        "stage. Send the output, or make it a summed loss over the batch's size. Keep both ends. "
        "Backward: receive a gradient unless you are last, run backward, and send the input's.",
    ),
    Exercise(
        "one_f_one_b_order",
        "one_f_one_b",
        _one_f_one_b_order,
        [
            advice.everybody_sends_first(
                "In the steady phase, put each send in one `transfer` with the receive that comes "
                "from the same neighbour."
            )
        ],
    ).with_hints(
        "Write the steps first, in three loops, and print them for p = 3 with m = 5, then with "
        "m = 1. How long is rank r's warm-up in each?",
        "In the steady phase a rank sends an activation while its neighbour sends it a gradient. "
        "Which transfers must share a call, on each side, for neither to wait for the other?",
        "Warm-up: receive, forward, send. Then receive the first steady input, if there is one. "
        "Each turn: forward; send it and receive the oldest gradient together; backward; send "
        "that and receive the next input, if any, together. Cool-down: receive, backward, send.",
    ),
    Exercise(
        "tied_embeddings",
        "sum_tied_gradients",
        _tied_embeddings,
        [
            advice.everybody_sends_first("Batch the two transfers, or let one end receive first."),
            advice.tied_mistake,
        ],
    ).with_hints(
        "Each end holds one term of the true gradient. What should both hold afterwards, and "
        "which ranks have nothing to do?",
        "The two ends swap tensors, as in lesson 02's deadlock. The other end's group rank is 0 "
        "or p − 1, and a peer is a world rank.",
        "Return at once if there is no weight, or only one rank. Otherwise send your gradient "
        "and receive the other's into a new buffer, in one batch. Wait, and only then add.",
    ),
    Exercise(
        "repair_loss_scale", "loss_share", _repair_loss_scale, [advice.empty_microbatch]
    ).with_hints(
        "It is right for microbatches of any sizes, as long as all the sequences are full. Try "
        "a batch with some short ones.",
        "What does `F.cross_entropy` divide by, when some targets are −100? And what does "
        "`numel` count?",
        "Every target that counts must have the same weight. Take the microbatch's sum and not "
        "its mean, which may be 0/0. Divide by the targets that count in all the microbatches.",
    ),
]
