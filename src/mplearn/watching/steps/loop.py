"""Follow one rank's training loop. Most steps cost only a few counters."""

from __future__ import annotations

import math
import sys
from types import FrameType
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mplearn.torch_internals.operators import unobserved
from mplearn.torch_internals.training_loop import has_overflowed
from mplearn.tracing.events import Event
from mplearn.tracing.locations import nearest_line, walk
from mplearn.tracing.recorder import calls_so_far
from mplearn.tracing.watches import Witness
from mplearn.watching.steps.batches import FirstBatches
from mplearn.watching.steps.history import History, Milestone, Steps
from mplearn.watching.steps.models import Models
from mplearn.watching.steps.optimizers import OptimizerTrack, is_looked_at
from mplearn.watching.steps.same_order import Epochs
from mplearn.watching.steps.stale import StaleOptimizers

_KEPT_OPTIMIZERS = 64
_KEPT_OVERFLOWS = 200
_MILESTONES = 9  # three steps


class LoopFollower:
    def __init__(self, rank: Witness) -> None:
        self.in_module = False
        self._rank = rank
        self._models, self._batches, self._epochs = Models(), FirstBatches(), Epochs()
        self._stale = StaleOptimizers(self._models)
        self._tracks: list[OptimizerTrack] = []
        self._by_id: dict[int, OptimizerTrack] = {}
        self._backward_passes = 0
        self._overflows: list[int] = []
        self._milestone, self._milestones_left = "", 0
        self._step: FrameType | None = None  # of the outermost step, since optimizers wrap others
        self._calls_before_update = 0
        self._summed, self._last_call = 0, -1
        self._has_stepped = self._may_send_weights = False

    def made_optimizer(self, optimizer: Optimizer) -> None:
        if not self._track_of(optimizer) and len(self._tracks) < _KEPT_OPTIMIZERS:
            track = OptimizerTrack(
                optimizer, Steps(self._rank.number, nearest_line()), self._models
            )
            self._tracks.append(track)
            self._by_id[id(optimizer)] = track
            self._milestones_left = _MILESTONES

    def made_ddp(self, ddp: DistributedDataParallel) -> None:
        self._models.ddps[id(ddp)] = ddp

    def replaced(self, module: nn.Module) -> None:
        if self._tracks:
            self._stale.replaced(module)

    def fetched(self, dataset: Any, sampler: Any, indices: list[Any], number: int) -> None:
        self._batches.from_loader = True
        self._epochs.fetched(dataset, sampler, indices, number)

    def started(self, event: Event) -> None:
        if event.op in ("sum", "avg"):
            self._summed += math.prod(event.shape)
        if event.phase != "backward":  # so it may bring new weights
            self._last_call = event.index
            for track in self._tracks:
                track.before_call()
            if self._has_stepped and math.prod(event.shape) > 1 and "ddp" not in event.role:
                self._may_send_weights = True

    def before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if id(module) not in self._models.called:
            self._models.called[id(module)] = module
        if self._tracks and torch.is_grad_enabled():
            self._reach("forward")
            if self._batches.wants_more:
                with unobserved():
                    self._batches.before_forward(module, args, kwargs)

    def before_backward(self, outputs: Any) -> None:
        self._backward_passes += 1
        self._epochs.backward()
        self._reach("backward")
        if self._tracks and self._batches.wants_more:
            with unobserved():
                self._batches.before_backward(outputs)
                if self._backward_passes == 2 and not self._tracks[0].weights:
                    self._meet_idle_optimizer()

    def after_backward(self) -> None:
        self._calls_before_update = calls_so_far()  # a closure runs inside the step

    def overflowed(self) -> None:
        if len(self._overflows) < _KEPT_OVERFLOWS:
            self._overflows.append(self._backward_passes)
        self._reach("stepped")

    def before_step(self, optimizer: Optimizer) -> None:
        frame = sys._getframe(2)
        if self._step and self._step in walk(frame):  # else that step has raised
            return
        if not (track := self._track_of(optimizer)):
            return
        with unobserved():
            if has_overflowed(optimizer):
                self.overflowed()
                return
            self._step, self._calls_before_update = frame, calls_so_far()
            if not track.steps.count:
                track.steps.line, self._milestones_left = nearest_line(), _MILESTONES
            track.before_step(optimizer, self._last_call)

    def after_step(self, optimizer: Optimizer) -> None:
        if self._step is not sys._getframe(2) or not (track := self._track_of(optimizer)):
            return
        self._step, self._has_stepped, calls = None, True, calls_so_far()
        with unobserved():
            track.after_step(self._backward_passes, calls, calls - self._calls_before_update)
            if is_looked_at(track.steps.count):
                self._stale.look(track, self._tracks)
        track.steps.summed = self._summed
        self._epochs.stepped(track.steps)
        self._reach("stepped")

    def finish(self) -> None:
        if not self._tracks:
            return
        with unobserved():
            for track in self._tracks:
                track.last_look()
                size = sum(math.prod(weight.shape) for weight in track.weights)
                steps = track.steps
                steps.is_summed_at_the_end = steps.summed < size <= self._summed - steps.summed
            for hazard in (*self._stale.hazards(), *self._epochs.hazards(self._rank.number)):
                self._rank.report(hazard)
        history = History(
            self._rank.number,
            [track.steps for track in self._tracks],
            [weight for track in self._tracks for weight in track.weights],
            self._batches.seen,
            self._backward_passes,
            self._overflows,
            self._models.architecture,
            self._models.has_dropout,
            self._may_send_weights,
        )
        self._rank.tell(history)

    def _track_of(self, optimizer: Optimizer) -> OptimizerTrack | None:
        track = self._by_id.get(id(optimizer))
        return track if track and track.optimizer() is optimizer else None

    def _meet_idle_optimizer(self) -> None:
        """In case this rank never steps, while the other ranks of its DDP do."""
        if self._models.ddps and (optimizer := self._tracks[0].optimizer()):
            self._tracks[0].meet([p for group in optimizer.param_groups for p in group["params"]])

    def _reach(self, milestone: Literal["forward", "backward", "stepped"]) -> None:
        if self._milestones_left and milestone != self._milestone:
            self._milestones_left -= 1
            self._milestone = milestone
            self._rank.tell(Milestone(self._rank.number, milestone, self._milestones_left == 0))
