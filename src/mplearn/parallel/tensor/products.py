"""A column layer's product, with its backward written out so that it can overlap communication."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..shards import Group, rank_and_size
from ..weight_gradients import (
    WeightGradStore,
    bias_gradient,
    forward_product,
    input_gradient,
    linear,
    weight_gradient,
)


def copy_and_multiply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: Group,
    postponed: WeightGradStore | None = None,
) -> Tensor:
    """The values and gradients of `F.linear(copy_to_group(x, group), weight, bias)`."""
    if not x.requires_grad or rank_and_size(group)[1] == 1:  # there is nothing to sum
        return linear(x, weight, bias, postponed)
    return _CopyAndMultiply.apply(x, weight, bias, group, postponed)


class _CopyAndMultiply(torch.autograd.Function):
    """Forward: y = xW + b. Backward: all-reduce x's gradient while computing W's."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group: Group,
        postponed: WeightGradStore | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.parameter, ctx.group, ctx.postponed = weight, group, postponed
        return forward_product(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_weight = grad_bias = None

        grad_x = input_gradient(grad, weight).to(x.dtype).contiguous()  # this rank's term
        summing = dist.all_reduce(grad_x, group=ctx.group, async_op=True)  # returns at once
        if ctx.needs_input_grad[1]:  # neither of these reads grad_x
            grad_weight = weight_gradient(ctx.parameter, grad, lambda: x, ctx.postponed)
        if ctx.needs_input_grad[2]:
            grad_bias = bias_gradient(grad)
        summing.wait()
        return grad_x, grad_weight, grad_bias, None, None
