"""Megatron's sequence parallelism (Korthikanti et al. 2022, arXiv 2205.05198).

Between a row-parallel linear and the next column-parallel one, tensor parallelism has every rank do
the same norm, dropout and residual on every token. An all-reduce is a reduce-scatter and then an
all-gather, so that work can go between the two, where a rank has only its own tokens.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ..collectives import copy_to_group
from ..communication import (
    all_gather_dim,
    reduce_scatter_dim,
    sizes_by_rank,
    start_all_gather_dim,
    start_reduce_scatter_dim,
)
from ..modules import ParallelModule
from ..shards import Group, rank_and_size, shard_sizes
from ..weight_gradients import (
    WeightGradStore,
    bias_gradient,
    input_gradient,
    linear_output,
    weight_gradient,
)

TOKENS = -2  # the dimension that is sharded: activations are [..., sequence, features]


def linear_with_all_gather(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: Group,
    length: int | None = None,
    postponed: WeightGradStore | None = None,
) -> Tensor:
    """`F.linear(all_gather(x, TOKENS, group), weight, bias)`, saving only this rank's tokens."""
    sizes = sizes_by_rank(x, TOKENS, length, group, "length")
    return _LinearWithAllGather.apply(x, weight, bias, sizes, group, postponed)


def reduce_scatter_and_add_bias(partial_sum: Tensor, bias: Tensor | None, group: Group) -> Tensor:
    """`reduce_scatter(partial_sum, TOKENS, group) + bias`, with the bias's whole gradient."""
    return _ReduceScatterAndAddBias.apply(partial_sum, bias, group)


class SequenceParallelNorm(ParallelModule):
    """A copy of an `nn.LayerNorm` or `nn.RMSNorm`, for this rank's tokens.

    Its parameters are replicated, and each rank uses them on different tokens. So each finds a
    partial sum of their gradients, and backward all-reduces them.
    """

    def __init__(self, norm: nn.LayerNorm | nn.RMSNorm, group: Group = None) -> None:
        super().__init__()
        if not isinstance(norm, nn.LayerNorm | nn.RMSNorm) or len(norm.normalized_shape) != 1:
            raise ValueError(
                "SequenceParallelNorm takes an nn.LayerNorm or nn.RMSNorm over the last dimension, "
                f"not {norm!r:.60}."
            )
        self.group, self.shape, self.eps = group, norm.normalized_shape, norm.eps
        self.subtracts_mean = isinstance(norm, nn.LayerNorm)
        self.weight = copy.deepcopy(norm.weight)
        self.bias = copy.deepcopy(getattr(norm, "bias", None))

    def forward(self, x: Tensor) -> Tensor:
        weight = bias = None
        if self.bias is not None:  # stacked, the two share one all-reduce
            weight, bias = copy_to_group(torch.stack([self.weight, self.bias]), self.group)
        elif self.weight is not None:
            weight = copy_to_group(self.weight, self.group)
        if self.subtracts_mean:
            assert self.eps is not None
            return F.layer_norm(x, self.shape, weight, bias, self.eps)
        return F.rms_norm(x, list(self.shape), weight, self.eps)


class _LinearWithAllGather(torch.autograd.Function):
    """Forward: all-gather the tokens, then the matmul. Backward: reduce-scatter x's gradient.

    W's gradient needs all of x. Keeping that would save no memory, so backward gathers it again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        sizes: list[int],
        group: Group,
        postponed: WeightGradStore | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)  # [..., sequence / ranks, in]
        ctx.parameter, ctx.sizes, ctx.group, ctx.postponed = weight, sizes, group, postponed
        return linear_output(all_gather_dim(x, TOKENS, sizes, group), weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        along = TOKENS, ctx.sizes, ctx.group
        grad_weight = None

        # The all-gather overlaps the first matmul, and the reduce-scatter the second.
        gathering = for_weight and ctx.postponed is None
        whole_x = (
            start_all_gather_dim(x, *along) if gathering else lambda: all_gather_dim(x, *along)
        )
        if for_x:
            partial_sum = input_gradient(grad, weight).to(x.dtype)  # [..., sequence, in]
            grad_x = start_reduce_scatter_dim(partial_sum, *along)
        if for_weight:
            grad_weight = weight_gradient(ctx.parameter, grad, whole_x, ctx.postponed)
        grad_bias = bias_gradient(grad) if for_bias else None
        return grad_x() if for_x else None, grad_weight, grad_bias, None, None, None


class _ReduceScatterAndAddBias(torch.autograd.Function):
    """Forward: reduce-scatter, and add the bias. Backward: all-gather.

    A rank adds the bias to its own tokens only. But backward gathers every token's gradient anyway,
    so summing those gives the bias's whole gradient with no further collective.
    """

    @staticmethod
    def forward(ctx: Any, partial_sum: Tensor, bias: Tensor | None, group: Group) -> Tensor:
        ctx.sizes, ctx.group = shard_sizes(partial_sum.size(TOKENS), rank_and_size(group)[1]), group
        y = reduce_scatter_dim(partial_sum, TOKENS, ctx.sizes, group)
        return y.detach() if bias is None else y + bias.to(y.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        whole = all_gather_dim(grad, TOKENS, ctx.sizes, ctx.group)
        return whole, bias_gradient(whole) if ctx.needs_input_grad[1] else None, None
