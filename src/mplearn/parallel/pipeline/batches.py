"""Cut a batch into microbatches, and weigh their losses so that the cut changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..shards import IGNORE_INDEX

SummedLoss = Callable[[Any, Any], Tensor]


class Microbatch(NamedTuple):
    inputs: Tensor | None
    targets: Tensor | None
    keywords: dict[str, Any]
    share: float  # of the batch's samples


@dataclass
class Batch:
    """What this rank was given. Only the first stage needs the inputs, and the last the targets."""

    inputs: Tensor | None
    targets: Tensor | None
    keywords: Mapping[str, Any]

    def __post_init__(self) -> None:
        for name, value in (("inputs", self.inputs), ("targets", self.targets)):
            if value is not None and not (isinstance(value, Tensor) and value.ndim and len(value)):
                found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
                raise ValueError(f"{name} must be a tensor of one or more samples, not {found}.")
        for name, value in (("targets", self.targets), *self.keywords.items()):
            if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"A pipeline gives no gradient to {name}. Pass {name}.detach().")

    def values(self) -> list[Any]:
        return [self.inputs, self.targets, *self.keywords.values()]

    def split(self, sizes: Sequence[int]) -> list[Microbatch]:
        """A keyword that is no tensor, or has one row for all samples, goes whole to each."""
        samples = sum(sizes)

        def cut(name: str, value: Any, may_be_shared: bool) -> Sequence[Any]:
            if not isinstance(value, Tensor) or (may_be_shared and value.shape[:1] in ((), (1,))):
                return [value] * len(sizes)
            if len(value) != samples:
                raise ValueError(
                    f"{name} has shape {list(value.shape)}, but the batch has {samples} samples. Its "
                    f"first dimension must be {samples}{', or 1 for all alike' * may_be_shared}."
                )
            return value.split_with_sizes(list(sizes))

        inputs, targets = cut("inputs", self.inputs, False), cut("targets", self.targets, False)
        parts = {name: cut(name, value, True) for name, value in self.keywords.items()}
        keywords = [{name: each[i] for name, each in parts.items()} for i in range(len(sizes))]
        return list(map(Microbatch, inputs, targets, keywords, (size / samples for size in sizes)))

    def backward(self, gradients: Mapping[int, Tensor], sizes: Sequence[int]) -> None:
        """Pass the microbatches' input gradients on, to whatever made the inputs."""
        if self.inputs is not None and gradients:
            parts = self.inputs.split_with_sizes(list(sizes))
            torch.autograd.backward([parts[i] for i in gradients], list(gradients.values()))


def share_of_mean(
    summed_loss: SummedLoss, targets: Tensor | None, count: float | Tensor | None
) -> SummedLoss:
    """A microbatch's part of the whole batch's mean loss: its sum, over the whole batch's count.

    A mean of the microbatches' means would give too much weight to those with few tokens.
    """
    if count is None:
        if targets is None:
            raise ValueError("The last stage's rank needs the targets, or else count=.")
        count = (targets != IGNORE_INDEX).sum() if targets.dtype == torch.int64 else targets.numel()
    divisor = count + (count == 0)  # with nothing to count, the loss is 0 and not NaN
    return lambda output, targets: summed_loss(output, targets).sum() / divisor


def check_is_summed(loss: SummedLoss) -> None:
    """Catch torch's own losses, which take a mean unless told not to."""
    function, options = getattr(loss, "func", loss), getattr(loss, "keywords", {})  # of a partial
    is_functional = getattr(function, "__module__", None) == "torch.nn.functional"
    reduction = (
        options.get("reduction", "mean") if is_functional else getattr(loss, "reduction", None)
    )
    if not callable(loss) or reduction in ("mean", "batchmean"):
        raise ValueError(
            "summed_loss must be a function that returns a microbatch's sum, and not its mean, "
            "such as nn.CrossEntropyLoss(reduction='sum')."
        )
