"""Train a small model with a pipeline schedule, beside the same model on one device."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mplearn.launch import device, run
from mplearn.parallel.pipeline import Pipeline, Schedule
from mplearn.tracing import Hazard

TOLERANCE = 1e-9

_WIDTH, _LEARNING_RATE = 8, 0.5


@dataclass(frozen=True)
class ScheduleTrial:
    losses: list[float]  # the pipeline's, in each optimizer step
    reference_losses: list[float]
    gradient_error: float  # the largest, over all parameters and steps
    peak_microbatches: list[float]  # counted on each rank, from a forward to its weight's gradient
    hazards: list[Hazard]

    @property
    def passed(self) -> bool:
        errors = [abs(ours - theirs) for ours, theirs in zip(self.losses, self.reference_losses)]
        return not self.hazards and all(e < TOLERANCE for e in [*errors, self.gradient_error])


def train_with(
    schedule: Schedule, steps: int, backend: str = "sim", seed: int = 0, share_gpu: bool = False
) -> ScheduleTrial:
    """Take some optimizer steps in float64, on a batch that the microbatches do not divide."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = nn.Sequential(*(_ResidualLayer(schedule.stages) for _ in range(schedule.stages)))
        x = torch.randn(2 * schedule.microbatches + 1, _WIDTH, dtype=torch.float64)
    targets = x.flip(-1).sin()
    arguments = model, schedule, x, targets, steps
    done = run(_on_rank, schedule.ranks, arguments, backend, share_gpu=share_gpu)

    def step_alone() -> Tensor:
        loss = nn.functional.mse_loss(model(x), targets)
        loss.backward()
        return loss

    with torch.enable_grad():
        reference_losses, expected = _train(model, step_alone, steps)
    losses, gradients, peaks = zip(*done.results)
    errors = [
        (gradient - expected[name.removeprefix("stages.")]).abs().max()
        for found in gradients
        for name, gradient in found.items()
    ]
    error = torch.stack(errors).max().item()
    return ScheduleTrial(losses[0], reference_losses, error, list(peaks), list(done.hazards))


class _ResidualLayer(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.linear, self.scale = nn.Linear(_WIDTH, _WIDTH, dtype=torch.float64), depth**-0.5

    def forward(self, x: Tensor) -> Tensor:
        return x + self.scale * self.linear(x.tanh())


def _on_rank(
    model: nn.Sequential, schedule: Schedule, x: Tensor, targets: Tensor, steps: int
) -> tuple[list[float], dict[str, Tensor], float]:
    pipeline = Pipeline.from_stages(list(model), schedule, device=device())
    batch = x.to(device()), targets.to(device()), nn.MSELoss(reduction="sum")
    changes = _watch_in_flight(pipeline.stages.values())
    losses, gradients = _train(pipeline, lambda: pipeline.step(*batch), steps)
    return losses, gradients, max(itertools.accumulate(changes)) * schedule.ranks / schedule.stages


def _watch_in_flight(stages: Iterable[nn.Module]) -> list[int]:
    """A list that gains 1 at each forward, and −1 when a weight gets its gradient."""
    changes: list[int] = []
    for stage in stages:
        stage.register_forward_hook(lambda *_: changes.append(1))
        weight = stage.get_parameter("linear.weight")
        weight.register_hook(lambda gradient: changes.append(-(gradient is not None)))
    return changes


def _train(
    model: nn.Module, step: Callable[[], Tensor], steps: int
) -> tuple[list[float], dict[str, Tensor]]:
    """Each step's loss, and each parameter's gradients as [steps, ...]."""
    losses: list[float] = []
    gradients: dict[str, list[Tensor]] = {name: [] for name, _ in model.named_parameters()}
    for _ in range(steps):
        model.zero_grad()
        losses.append(step().item())
        with torch.no_grad():  # plain SGD: the first torch.optim optimizer takes seconds to import
            for name, parameter in model.named_parameters():
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                gradients[name].append(gradient.cpu())
                parameter.sub_(gradient, alpha=_LEARNING_RATE)
    return losses, {name: torch.stack(each) for name, each in gradients.items()}
