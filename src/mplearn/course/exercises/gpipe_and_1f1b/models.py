"""The model that lesson 08's exercises put in a pipeline, and one rank's work on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from mplearn.checking.report import InterfaceError
from mplearn.parallel.shards import IGNORE_INDEX
from mplearn.tracing.recorder import calls_so_far

VOCAB, WIDTH = 13, 5
_BOUNDARY_WIDTHS = (7, 11, 6)  # all different, so that a buffer of the wrong one shows

# From the microbatches' summed losses and their targets to the batch's loss.
Weighting = Callable[[Sequence[Tensor], Sequence[Tensor]], Any]
# From microbatch i's logits, every microbatch's targets and i to its part of that loss.
Share = Callable[[Tensor, list[Tensor], int], Tensor]


def counted(targets: Tensor) -> Tensor:
    return (targets != IGNORE_INDEX).sum()


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="sum")


def true_share(logits: Tensor, targets: list[Tensor], i: int) -> Tensor:
    return summed_loss(logits, targets[i]) / sum(map(counted, targets))


def boundary_widths(stages: int) -> list[int]:
    return list(_BOUNDARY_WIDTHS[: stages - 1])


class LoggedStage(nn.Module):
    """It notes each forward and backward in `log`, with how many calls the rank had made by then."""

    def __init__(self, number: int, stages: int) -> None:
        super().__init__()
        widths = [WIDTH, *boundary_widths(stages), WIDTH]
        is_first, is_last = number == 0, number == stages - 1
        self.embedding = nn.Embedding(VOCAB, WIDTH) if is_first else None
        self.linear = nn.Linear(widths[number], widths[number + 1])
        self.head = nn.Linear(WIDTH, VOCAB, bias=False) if is_last else None
        self.in_features = None if is_first else widths[number]
        self.out_features = VOCAB if is_last else widths[number + 1]
        self.log: list[tuple[str, int]] | None = None

    def forward(self, x: Tensor) -> Tensor:
        y = self.linear(x if self.embedding is None else self.embedding(x)).tanh()
        y = y if self.head is None else self.head(y)
        if (log := self.log) is not None:
            log.append(("F", calls_so_far()))
            if y.requires_grad:
                y.register_hook(lambda _: log.append(("BW", calls_so_far())))
        return y


class StagedModel(nn.Module):
    """It predicts each token from the one before. A `weighting` acts out a mistake."""

    def __init__(
        self,
        stages: int,
        sizes: Sequence[int],
        tied: bool = False,
        weighting: Weighting | None = None,
    ) -> None:
        super().__init__()
        self.stages = nn.Sequential(*(LoggedStage(number, stages) for number in range(stages)))
        self.sizes, self.weighting = list(sizes), weighting
        if tied:
            head = self.stages[-1].get_submodule("head")
            head.weight = self.stages[0].get_parameter("embedding.weight")

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        if self.weighting is None:
            return summed_loss(self.stages(tokens), targets) / counted(targets)
        parts = targets.split_with_sizes(self.sizes)
        logits = self.stages(tokens).split(self.sizes)
        return self.weighting([*map(summed_loss, logits, parts)], parts)


class OnThisRank(nn.Module):
    def __init__(self, model: Any, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group, self.rank, self.ranks = group, dist.get_rank(group), dist.get_world_size(group)
        self.stage: LoggedStage = model.stages[self.rank]
        self.sizes: list[int] = model.sizes
        self.is_first, self.is_last = self.rank == 0, self.rank == self.ranks - 1
        dist.barrier(group)  # NCCL needs every member in a group's first call, if that is a batch


class StageActions:
    """One rank's steps and transfers, for somebody else to put in order."""

    def __init__(
        self,
        here: OnThisRank,
        tokens: Tensor | None,
        targets: Tensor | None,
        sequence: tuple[int, ...] = (),
        share: Share = true_share,
    ) -> None:
        self._here, self._sequence, self._share = here, sequence, share
        self._targets = [] if targets is None else list(targets.split_with_sizes(here.sizes))
        self._x = {} if tokens is None else dict(enumerate(tokens.split_with_sizes(here.sizes)))
        self._y: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor] = {}
        self._finished: set[int] = set()

    def forward(self, i: int) -> None:
        self._check("forward({})", i, i in self._x, "its input has been received")
        if i in self._y:
            self._refuse(f"forward({i}) a second time.", cause="action_repeated")
        y = self._here.stage(self._x[i])
        self._y[i] = self._share(y, self._targets, i) if self._here.is_last else y

    def backward(self, i: int) -> None:
        self._check("backward({})", i, i in self._y, "its forward")
        has_gradient = self._here.is_last or i in self._gradients
        self._check("backward({})", i, has_gradient, "its gradient has been received")
        if i in self._finished:
            self._refuse(f"backward({i}) a second time.", cause="action_repeated")
        self._y[i].backward(self._gradients.pop(i, None))
        self._finished.add(i)

    def transfer(
        self,
        *,
        send_activation: int | None = None,
        receive_activation: int | None = None,
        send_gradient: int | None = None,
        receive_gradient: int | None = None,
    ) -> None:
        """Make these transfers in one batch, and wait. Those that have no neighbour are skipped."""
        here, batch = self._here, []

        def add(call: Any, tensor: Any, towards: int) -> None:
            peer = dist.get_global_rank(here.group, here.rank + towards)
            batch.append(dist.P2POp(call, tensor.detach().contiguous(), peer, here.group))

        if (i := send_activation) is not None and not here.is_last:
            self._check("transfer(send_activation={})", i, i in self._y, "its forward")
            add(dist.isend, self._y[i], 1)
        if (i := send_gradient) is not None and not here.is_first:
            self._check("transfer(send_gradient={})", i, i in self._finished, "its backward")
            add(dist.isend, self._x[i].grad, -1)
        if (i := receive_activation) is not None and not here.is_first:
            self._check("transfer(receive_activation={})", i)
            self._x[i] = self._buffer(i, here.stage.in_features).requires_grad_()
            add(dist.irecv, self._x[i], -1)
        if (i := receive_gradient) is not None and not here.is_last:
            self._check("transfer(receive_gradient={})", i)
            self._gradients[i] = self._buffer(i, here.stage.out_features)
            add(dist.irecv, self._gradients[i], 1)
        for handle in dist.batch_isend_irecv(batch) if batch else ():
            handle.wait()

    def _buffer(self, i: int, width: Any) -> Tensor:
        return self._here.stage.linear.weight.new_empty(self._here.sizes[i], *self._sequence, width)

    def _check(self, call: str, i: int, is_ready: bool = True, needed: str = "") -> None:
        m, call = len(self._here.sizes), call.format(repr(i))
        if type(i) is not int or not 0 <= i < m:
            absent = (
                f"{call}, but with m = {m} there is no such microbatch, and no rank to pair with."
            )
            cause, fix = (
                "microbatch_out_of_range",
                "Check the first and the last turn of each loop.",
            )
            if i == m and m < self._here.ranks and not self._finished and not self._here.is_last:
                cause, fix = "surplus_send", "A warm-up cannot be longer than the microbatch count."
            self._refuse(f"{absent} {fix}", cause)
        if not is_ready:
            self._refuse(f"{call} before {needed}.", cause="action_too_early")

    def _refuse(self, what: str, cause: str) -> None:
        raise InterfaceError(f"Rank {self._here.rank} of {self._here.ranks} calls {what}", cause)


def finish(worker: StageActions) -> Tensor | None:
    """The batch's loss, on the last rank."""
    here = worker._here
    if left := sorted(set(range(len(here.sizes))) - worker._finished):
        raise InterfaceError(
            f"Rank {here.rank} of {here.ranks} returns without backward({left[0]}). A cool-down "
            "must take the backwards that are left.",
            cause="action_missing",
        )
    return torch.stack(list(worker._y.values())).sum().detach() if here.is_last else None


def in_gpipe_order(worker: StageActions, microbatches: int) -> Tensor | None:
    for i in range(microbatches):
        worker.transfer(receive_activation=i)
        worker.forward(i)
        worker.transfer(send_activation=i)
    for i in range(microbatches):
        worker.transfer(receive_gradient=i)
        worker.backward(i)
        worker.transfer(send_gradient=i)
    return finish(worker)
