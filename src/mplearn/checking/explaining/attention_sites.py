"""Find the attention inside a model, and ask what other dQ, dK and dV would do to its gradients.

Autograd's graph shows attention as a matmul, a softmax and a matmul, however it was written.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mplearn.checking.judging.evidence import Evidence, graph_nodes
from mplearn.checking.judging.tensor_diff import Comparison
from mplearn.checking.running.reference import as_leaves, copies, upstream_gradient
from mplearn.torch_internals.saved_operands import operands_of

_REACH = 8  # nodes between a matmul and its softmax


@dataclass
class Dependents:
    """The elements of the model's gradients that depend on only one of dQ, dK and dV."""

    masks: list[tuple[Comparison, Tensor]]
    act: Callable[[Tensor, list[str]], list[Tensor]]

    @property
    def wrong(self) -> bool:
        return not self._agree([c.flat for c, _ in self.masks])

    def matches(self, gradient: Tensor) -> bool:
        """Whether the ranks' gradients are those that this dQ, dK or dV gives."""
        return not self.masks or self._agree(self.act(gradient, [c.name for c, _ in self.masks]))

    def _agree(self, gradients: Sequence[Tensor]) -> bool:
        return not any(
            (c.errors(chunk.values, gradient.flatten()[chunk.where]) & mask[chunk.where]).any()
            for (c, mask), gradient in zip(self.masks, gradients)
            for claim in c.claims
            for chunk in claim.chunks()
        )


class Site:
    """One attention in one forward pass of the reference. Its tensors are [heads, tokens, width]."""

    def __init__(
        self, evidence: Evidence, output: Tensor, leaves: dict[str, Tensor], *nodes: Any
    ) -> None:
        self._evidence, self._output, self._leaves = evidence, output, leaves
        self._scores, self._mix = nodes  # Q·Kᵀ and P·V
        (self.q, keys), (self.weights, self.v) = operands_of(self._scores), operands_of(self._mix)
        self.k = keys.mT
        self.upstream = torch.empty(0)  # the gradient of P·V, once `dependents` has run

    @classmethod
    def before(cls, evidence: Evidence, tensor: str) -> Site | None:
        """The last attention that backward goes through on its way to this gradient."""
        reference = evidence.reference
        model, inputs = reference.twin(), as_leaves(reference.inputs, torch.device("cpu"))
        with reference.running(), sdpa_kernel(SDPBackend.MATH):
            output = model(*copies(inputs))
        named: dict[str, Tensor] = {f"{name}.grad": p for name, p in model.named_parameters()}
        named |= {evidence.input_name(index): x for index, x in enumerate(inputs)}
        leaves = {name: x for name, x in named.items() if name in evidence.comparisons}
        found = []
        for mix in filter(_is_matmul, graph_nodes(output.grad_fn)):
            softmax = _nearest(mix, lambda node: "Softmax" in node.name())
            if scores := softmax and _nearest(softmax, _is_matmul):
                below = [getattr(node, "variable", None) for node in graph_nodes(mix)]
                if any(leaf is leaves[tensor] for leaf in below):
                    found.append((len(below), scores, mix))
        for _, scores, mix in sorted(found, key=lambda entry: entry[0]):
            if all(_operand_nodes(scores) + _operand_nodes(mix)):
                return cls(evidence, output, leaves, scores, mix)
        return None

    def scale(self) -> float | None:
        """The factor on Q·Kᵀ. None if more than that and a mask comes before the softmax."""
        allowed, raw = self.weights > 0, self.q @ self.k.mT
        if raw.shape != allowed.shape:
            return None

        def centred(x: Tensor) -> Tensor:
            x = x.where(allowed, 0)
            return (x - x.sum(-1, keepdim=True) / allowed.sum(-1, keepdim=True))[allowed]

        logs, products = centred(self.weights.log()), centred(raw)
        scale = float(logs @ products / (products @ products))
        return scale if logs.allclose(scale * products, atol=1e-6) else None

    def dependents(self) -> list[Dependents]:
        """For dQ, dK and dV. A NaN in one of them marks every element that depends on it."""
        names = list(self._leaves)
        reached = [
            [gradient.isnan().flatten() for gradient in self._backward(which, math.nan, names)]
            for which in range(3)
        ]
        dependents = []
        for which in range(3):
            masks = []
            for name, *marks in zip(names, *reached):
                if (alone := marks[which] & ~marks[which - 1] & ~marks[which - 2]).any():
                    masks.append((self._evidence.comparisons[name], alone))
            dependents.append(Dependents(masks, partial(self._backward, which)))
        return dependents

    def _backward(self, which: int, gradient: Tensor | float, names: list[str]) -> list[Tensor]:
        """These gradients of the model, with `gradient` in place of dQ, dK or dV."""

        def changed(place: int, true: Tensor | None) -> Tensor | None:
            if true is None or place != which:
                return true
            new = torch.as_tensor(gradient, dtype=true.dtype)
            return torch.zeros_like(true) + (new.mT if place == 1 and new.dim() else new)

        def after_mix(given: Any, arriving: Any) -> Any:
            self.upstream = arriving[0]
            return *given[:-1], changed(2, given[-1])

        def after_scores(given: Any, _arriving: Any) -> Any:
            return *given[:-2], changed(0, given[-2]), changed(1, given[-1])

        leaves, upstream = [self._leaves[name] for name in names], upstream_gradient(self._output)
        with self._mix.register_hook(after_mix), self._scores.register_hook(after_scores):
            found = torch.autograd.grad(
                self._output, leaves, upstream, retain_graph=True, materialize_grads=True
            )
        return [each.to_dense() for each in found]


def _is_matmul(node: Any) -> bool:
    return node.name() in ("BmmBackward0", "MmBackward0", "BaddbmmBackward0")


def _nearest(start: Any, is_wanted: Callable[[Any], bool]) -> Any:
    """Along the first operand, with no matmul between."""
    nodes = graph_nodes(_operand_nodes(start)[0], _REACH)
    found = next((node for node in nodes if is_wanted(node) or _is_matmul(node)), None)
    return found if found and is_wanted(found) else None


def _operand_nodes(node: Any) -> list[Any]:
    following = [after for after, _ in node.next_functions]
    return following[-2:] if _is_matmul(node) else following
