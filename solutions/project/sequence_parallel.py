"""Sequence parallelism (SP), as in Megatron-LM (Korthikanti et al. 2022, arXiv 2205.05198).

Between the tensor-parallel regions are only norms and residual additions, which treat each token
alone. So there each TP rank can keep a shard of the sequence. g becomes a reduce-scatter, and f an
all-gather. Together they send as many bytes as the all-reduce that they replace.

The linears here save the gathered input for backward. Megatron saves only the shard, and all-gathers
it again (lesson 10).
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from collectives import all_gather, reduce_scatter
from data_parallel import all_reduce_gradients
from model import Llama
from tensor_parallel import apply_tensor_parallel

SEQUENCE = 1  # in [batch, tokens, hidden]


class GatherFromSequenceParallelRegion(torch.autograd.Function):
    """The new f. Every rank uses every token, so each gets only a partial sum of the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return all_gather(x, SEQUENCE, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return reduce_scatter(grad, SEQUENCE, ctx.group), None


class ReduceScatterToSequenceParallelRegion(torch.autograd.Function):
    """The new g. Each rank's partial sum covers every token, and so needs every token's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return reduce_scatter(x, SEQUENCE, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_gather(grad, SEQUENCE, ctx.group), None


def apply_sequence_parallel(model: Llama, group: ProcessGroup) -> None:
    f, g = GatherFromSequenceParallelRegion.apply, ReduceScatterToSequenceParallelRegion.apply
    apply_tensor_parallel(model, group, f, g)


def all_reduce_norm_gradients(model: Llama, group: ProcessGroup) -> None:
    """Each rank's norms have seen only its own tokens, so their gradients are partial sums."""
    norms = (module for module in model.modules() if isinstance(module, nn.RMSNorm))
    all_reduce_gradients((norm.weight for norm in norms), group)
