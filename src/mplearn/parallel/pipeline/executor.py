"""Run any valid schedule."""

from __future__ import annotations

import contextlib
import functools
import itertools
import zlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import recomputation
from ..communication import all_gather_dim
from ..modules import ParallelModule
from ..shards import Group, rank_and_size, shard_sizes
from .batches import Batch, SummedLoss, check_is_summed, share_of_mean
from .forms import FormMemory, integers
from .mail import Mail
from .ordering import Transfer, program_of, receiving_early
from .schedule import Schedule, Step
from .split_backward import postponing
from .tied import Tie, find_holders, shared_parameters, summing_gradients
from .timing import time_schedule
from .worker import Worker, is_autocasting


class Pipeline(ParallelModule):
    """This rank's stages of a model. Every rank of the group must build it, and call it, together.

    `stages` is the rank's module, or a mapping from stage number to module. A stage takes one tensor,
    and the call's keywords, and returns one tensor.

    `tied` gives a name to each parameter of which other ranks have a copy. The copies take the lowest
    rank's values now, and the sum of their gradients in each step. `recompute` is True, or the stages
    that should keep only their input for backward. `device` moves the stages there first.
    `remember_shapes=False` is for stages whose output's shape depends on their input's values.
    """

    is_pipeline = True

    def __init__(
        self,
        stages: nn.Module | Mapping[int, nn.Module],
        schedule: Schedule,
        group: Group = None,
        *,
        tied: Mapping[str, nn.Parameter] | None = None,
        recompute: bool | Collection[int] = False,
        device: torch.device | str | None = None,
        remember_shapes: bool = True,
    ) -> None:
        super().__init__()
        self.schedule, self.group, self._rank = schedule, group, _rank_in(schedule, group)
        self.stages = _own_stages(stages, schedule.stages_of(self._rank), self._rank)
        self._recomputed = _recomputed_stages(recompute, schedule.stages)
        self._is_split = any(step.kind == "W" for step in schedule.steps[self._rank])
        self._first_rank, self._last_rank = schedule.placement[0], schedule.placement[-1] or 0
        self._programs: dict[tuple[int, bool], list[Step | Transfer]] = {}
        self._memory = FormMemory(remember_shapes)
        self._paths = _paths_of(tied or {}, self.stages)  # `to` may replace the parameters
        self._given_device = None if device is None else torch.device(device)
        if device is not None:
            self.stages.to(device)
        self._holders = self._meet()
        with torch.no_grad():
            for tie in self._ties():
                values = tie.spread(tie.parameter.clone())
                if tie.is_copy:
                    tie.parameter.copy_(values)

    @classmethod
    def from_stages(
        cls, stages: Sequence[nn.Module], schedule: Schedule, group: Group = None, **options: Any
    ) -> Pipeline:
        """Keep this rank's part of a whole model. Parameters that its stages share are tied."""
        rank, stages = _rank_in(schedule, group), list(stages)
        if len(stages) != schedule.stages:
            raise ValueError(
                f"The schedule has {schedule.stages} stages, but {len(stages)} were given."
            )
        mine = {stage: stages[stage] for stage in schedule.stages_of(rank)}
        held = {parameter for stage in mine.values() for parameter in stage.parameters()}
        tied = {name: each for name, each in shared_parameters(stages).items() if each in held}
        return cls(mine, schedule, group, tied=tied, **options)

    def step(
        self,
        inputs: Tensor | None,
        targets: Tensor | None,
        summed_loss: SummedLoss,
        *,
        count: float | Tensor | None = None,
        **keywords: Any,
    ) -> Tensor:
        """Add the whole batch's gradients to `.grad`, and return its mean loss on every rank.

        `summed_loss(output, targets)` is a microbatch's sum. The mean is over `count`, which by default
        is the number of targets, less any that are −100. Keyword tensors are split with the batch.
        Under `torch.no_grad()`, this only finds the loss.
        """
        check_is_summed(summed_loss)
        loss = share_of_mean(summed_loss, targets, count) if self._rank == self._last_rank else None
        result = self._run(Batch(inputs, targets, keywords), loss, wants_loss=True)
        assert result is not None
        return result

    def forward(self, inputs: Tensor | None, **keywords: Any) -> Tensor | None:
        """The whole batch's output on the last stage's rank, and None elsewhere. It keeps no graph."""
        with torch.no_grad():
            return self._run(Batch(inputs, None, keywords), None, wants_loss=False)

    def share(self, tensor: Tensor | None) -> Tensor:
        """Give every rank a tensor from the last stage's rank, such as the next token."""
        if self._rank != self._last_rank:
            tensor = None
        elif isinstance(tensor, Tensor):
            tensor = tensor.detach()
        else:
            raise ValueError(
                f"The last stage's rank must give a tensor, not {type(tensor).__name__}."
            )
        if tensor is not None and self.schedule.ranks == 1:
            return tensor
        mail = Mail(self.group, self._device([] if tensor is None else [tensor]), {})
        return mail.share(tensor, self._last_rank, (0, 0))

    def tied_parameters(self) -> list[nn.Parameter]:
        """This rank's parameters of which another rank has a copy."""
        return [tie.parameter for tie in self._ties()]

    def second_copies(self) -> list[nn.Parameter]:
        """The tied parameters that a lower rank has too. Leave them out of a norm over all ranks."""
        return [tie.parameter for tie in self._ties() if tie.is_copy]

    def _run(self, batch: Batch, loss: SummedLoss | None, wants_loss: bool) -> Tensor | None:
        if self._rank == self._first_rank and batch.inputs is None:
            raise ValueError(f"Rank {self._rank} has the first stage, so it needs the inputs.")
        device, training = self._device(batch.tensors()), torch.is_grad_enabled()
        samples, call = self._agree(batch, device, wants_loss + training)
        sizes = shard_sizes(samples, min(samples, self.schedule.microbatches))
        mail = Mail(self.group, device, self._memory.recall(call))
        last_stage = self.schedule.stages - 1
        worker = Worker(
            self._callables(training), last_stage, batch.split(sizes), loss, mail, device
        )
        with contextlib.ExitStack() as during:
            if training:
                during.enter_context(summing_gradients(self._ties()))
            if training and self._is_split:
                during.enter_context(postponing(self.stages, worker.postponed))
            worker.run(self._program(len(sizes), training, knows_forms=bool(mail.forms)))
            if batch.inputs is not None and worker.input_gradients:
                gradient = torch.zeros_like(batch.inputs)
                for i, piece in worker.input_gradients.items():
                    gradient.narrow(0, sum(sizes[:i]), sizes[i]).copy_(piece)
                batch.inputs.backward(gradient)
        results = [worker.results[i] for i in sorted(worker.results)]
        result = None
        if results:
            result = torch.stack(results).sum() if wants_loss else torch.cat(results)
        if wants_loss and self.schedule.ranks > 1:
            result = mail.share(result, self._last_rank, (last_stage, 0))
        self._memory.learn(call, mail.forms, sizes)
        return result

    def _meet(self) -> dict[str, list[int]]:
        """Check that all ranks have one schedule, and find who holds each tied parameter."""
        tied = {name: self.stages.get_parameter(path) for name, path in self._paths.items()}
        forms = {name: f"{list(each.shape)} {each.dtype}" for name, each in tied.items()}
        everyone: list[Any] = [
            (zlib.crc32(str(self.schedule).encode()), forms)
        ] * self.schedule.ranks
        if len(everyone) > 1:
            with torch.device("cpu"):  # and not `meta`, if the model is being built there
                dist.all_gather_object(everyone, everyone[0], group=self.group)
        if len({checksum for checksum, _ in everyone}) > 1:
            raise ValueError("The ranks have different schedules. Give each the same, whole one.")
        return find_holders([forms for _, forms in everyone])

    def _agree(self, batch: Batch, device: torch.device, mode: int) -> tuple[int, Hashable]:
        """One small all-gather tells every rank the batch's size, and what sort of call this is."""
        state = [(each.requires_grad, each.dtype) for each in self.parameters()]
        modes = [module.training for module in self.stages.values()]
        autocast = is_autocasting(device) and torch.get_autocast_dtype(device.type)
        signature = hash((batch.signature(), *state, *modes, autocast, mode))
        trained = {
            name: self.stages.get_parameter(path).requires_grad
            for name, path in self._paths.items()
        }
        size = 0 if batch.inputs is None else len(batch.inputs)
        rows = [[signature, size, mode, *(trained.get(name, False) for name in self._holders)]]
        if self.schedule.ranks > 1:
            rows = all_gather_dim(
                integers(rows[0], device)[None], 0, [1] * self.schedule.ranks, self.group
            ).tolist()
        signatures, sizes, calls, *trainings = zip(*rows)
        if len(set(calls)) > 1:
            raise ValueError(
                "Some ranks train while others only run forward. All must make one call."
            )
        if len(set(sizes) - {0}) > 1:
            raise ValueError(
                f"The ranks' inputs have {list(sizes)} samples. Give all the same batch."
            )
        for (name, holders), flags in zip(self._holders.items(), trainings):
            if len({flags[holder] for holder in holders}) > 1:
                raise ValueError(f"Only some copies of {name!r} are frozen. Freeze all or none.")
        return max(sizes), signatures

    def _ties(self) -> list[Tie]:
        return [
            Tie(self.stages.get_parameter(self._paths[name]), holders, self.group)
            for name, holders in self._holders.items()
            if self._rank in holders
        ]

    def _program(
        self, microbatches: int, training: bool, knows_forms: bool
    ) -> list[Step | Transfer]:
        key = microbatches, training
        if key not in self._programs:
            self._programs[key] = program_of(self._rank, self.schedule, *key)
        # If the pipeline has all the ranks, its stages have nobody else to talk to.
        if knows_forms and self.schedule.ranks == dist.get_world_size():
            return receiving_early(self._programs[key], self._rank)
        return self._programs[key]

    def _callables(self, training: bool) -> dict[int, Any]:
        return {
            int(stage): functools.partial(recomputation.recompute, module)
            if training and int(stage) in self._recomputed
            else module
            for stage, module in self.stages.items()
        }

    def _device(self, given: Sequence[Tensor]) -> torch.device:
        for tensor in itertools.chain(self.parameters(), self.buffers()):
            return tensor.device
        return self._given_device or (given[0] if given else torch.empty(0)).device


def _rank_in(schedule: Schedule, group: Group) -> int:
    time_schedule(schedule)  # which refuses one that cannot run
    rank, ranks = rank_and_size(group)
    if ranks != schedule.ranks:
        raise ValueError(f"The schedule is for {schedule.ranks} ranks, but the group has {ranks}.")
    return rank


def _own_stages(
    stages: nn.Module | Mapping[int, nn.Module], numbers: list[int], rank: int
) -> nn.ModuleDict:
    if isinstance(stages, nn.Module) and len(numbers) == 1:
        stages = {numbers[0]: stages}
    if not isinstance(stages, Mapping) or set(stages) != set(numbers):
        found = list(stages) if isinstance(stages, Mapping) else f"a {type(stages).__name__}"
        raise ValueError(
            f"The schedule gives rank {rank} the stages {numbers}, but it got {found}. Pass a dict "
            "from those numbers to modules, or give the whole model to Pipeline.from_stages."
        )
    return nn.ModuleDict({str(number): stages[number] for number in numbers})


def _recomputed_stages(recompute: bool | Collection[int], stages: int) -> set[int]:
    if isinstance(recompute, bool):
        return set(range(stages) if recompute else ())
    if not isinstance(recompute, Collection) or not set(recompute) <= set(range(stages)):
        raise ValueError(
            f"recompute must be a bool, or list stages below {stages}, not {recompute!r}."
        )
    return set(recompute)


def _paths_of(tied: Mapping[str, nn.Parameter], stages: nn.Module) -> dict[str, str]:
    paths = {parameter: path for path, parameter in stages.named_parameters()}
    for name, parameter in tied.items():
        if parameter not in paths:
            raise ValueError(f"tied[{name!r}] must be a parameter of this rank's stages.")
    if len(set(tied.values())) < len(tied):
        raise ValueError("tied has one parameter under two names. Give it one.")
    return {name: paths[parameter] for name, parameter in tied.items()}
