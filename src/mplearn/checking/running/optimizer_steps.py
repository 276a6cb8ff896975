"""Optimizer steps, taken in the same way on the ranks and on the reference."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mplearn.checking.running.memory import local, local_gradient
from mplearn.checking.running.reference import Reference, copies, upstream_gradient
from mplearn.errors import UsageError

OnModule = Callable[[nn.Module], Any]


@dataclass
class StepRecord:
    """What one step did, by the names of the module's parameters."""

    output: Tensor | None
    gradients: dict[str, Tensor | None]  # after backward
    clipped: dict[str, Tensor | None]  # after `before_step`
    weights: dict[str, Tensor]  # after the optimizer's step


@dataclass(frozen=True)
class TrainingLoop:
    """How one side trains."""

    optimizer: OnModule
    before_step: OnModule | None
    steps: int

    def take_step(self, module: nn.Module, optimizer: Any, output: Tensor | None) -> StepRecord:
        gradients = clipped = _gradients(module)
        if self.before_step:
            self.before_step(module)
            clipped = _gradients(module)
        optimizer.step()
        weights = {name: local(p).clone() for name, p in module.named_parameters()}
        optimizer.zero_grad()
        return StepRecord(output, gradients, clipped, weights)

    def train(self, reference: Reference, forgetful: bool = False) -> list[StepRecord]:
        """One device's steps. `forgetful` makes a new optimizer for each."""
        model, steps = copy.deepcopy(reference.module), []
        try:
            with reference.running():
                optimizer = self.optimizer(model)
                for _ in range(self.steps):
                    output = model(*copies(reference.inputs))
                    output.backward(upstream_gradient(output))
                    steps.append(self.take_step(model, optimizer, output.detach()))
                    optimizer = self.optimizer(model) if forgetful else optimizer
        except Exception as error:
            raise UsageError(
                f"The reference fails to take a step: {type(error).__name__}: {error} Both optimizer "
                "and before_step take the module. If yours need ranks, give their one-device "
                "counterparts as reference_optimizer and reference_before_step."
            ) from error
        weights = steps[-1].weights
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise UsageError("The reference's weights overflow. Lower the learning rate.")
        if all(tensor.equal(reference.parameters[name]) for name, tensor in weights.items()):
            raise UsageError("The optimizer moves no weight of the reference. Raise its lr.")
        return steps

    def clip(self, reference: Reference, gradients: dict[str, Tensor]) -> dict[str, Tensor | None]:
        """What `before_step` makes of these gradients on one device."""
        model = reference.twin()
        for name, gradient in gradients.items():
            model.get_parameter(name).grad = gradient.clone()
        if self.before_step:
            with reference.running():
                self.before_step(model)
        return _gradients(model)


def _gradients(module: nn.Module) -> dict[str, Tensor | None]:
    return {name: local_gradient(p) for name, p in module.named_parameters()}


def joined(tensors: Any, like: dict[str, Tensor]) -> Tensor:
    """One vector, in the order of `like`, with zeros for what is None."""
    parts = [
        torch.zeros(model.numel()) if tensors.get(name) is None else tensors[name].flatten()
        for name, model in like.items()
    ]
    return torch.cat([torch.empty(0).double(), *(part.double() for part in parts)])
