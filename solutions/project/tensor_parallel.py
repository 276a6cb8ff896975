"""Tensor parallelism (TP), as in Megatron-LM (Shoeybi et al. 2019, arXiv 1909.08053).

Attention and the MLP are each a *tensor-parallel region*:

    x ──► f ──► column-parallel linears ──► heads, or SwiGLU ──► row-parallel linear ──► g ──► y

Outside a region the activations are replicated. Inside, each rank has its own heads or features, and
needs no other rank. Only f and g communicate, and each is the other's backward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from data import IGNORED
from mesh import divide
from model import Llama

Mapping = Callable[[Tensor, ProcessGroup], Tensor]


def all_reduce(x: Tensor, group: ProcessGroup, op: dist.ReduceOp = dist.ReduceOp.SUM) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)  # the collective works in place
    dist.all_reduce(total, op, group)
    return total


class CopyToTensorParallelRegion(torch.autograd.Function):
    """Megatron's f. Every rank uses x, so each gets only a partial sum of its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_reduce(grad, ctx.group), None


class ReduceFromTensorParallelRegion(torch.autograd.Function):
    """Megatron's g. Every rank goes on with the same sum, so each gets its whole gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        return all_reduce(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def shard_weight(weight: Tensor, dim: int, group: ProcessGroup) -> nn.Parameter:
    shard = weight.detach().tensor_split(group.size(), dim)[group.rank()]
    # A view would keep the whole weight in memory.
    parameter = nn.Parameter(shard.clone(memory_format=torch.contiguous_format))
    parameter.partition_dim = dim  # a parameter that lacks this is replicated
    return parameter


class ColumnParallelLinear(nn.Module):
    """A shard of the output features. Its input has passed through f."""

    def __init__(self, linear: nn.Linear, group: ProcessGroup) -> None:
        super().__init__()
        self.weight = shard_weight(linear.weight, 0, group)  # torch stores [out, in]

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


class RowParallelLinear(nn.Module):
    """A shard of the input features, which gives a partial sum of the output."""

    def __init__(self, linear: nn.Linear, group: ProcessGroup, g: Mapping) -> None:
        super().__init__()
        self.weight, self.group, self.g = shard_weight(linear.weight, 1, group), group, g

    def forward(self, x: Tensor) -> Tensor:
        return self.g(F.linear(x, self.weight), self.group)


class VocabParallelEmbedding(nn.Module):
    """A shard of the vocabulary. A token gets its row from one rank, and zeros from the others."""

    def __init__(self, embedding: nn.Embedding, group: ProcessGroup, g: Mapping) -> None:
        super().__init__()
        self.weight, self.group, self.g = shard_weight(embedding.weight, 0, group), group, g
        self.vocab_size = embedding.num_embeddings

    def forward(self, tokens: Tensor) -> Tensor:
        rows, is_mine = find_in_shard(tokens, self.vocab_size, self.group)
        return self.g(F.embedding(rows, self.weight) * is_mine[..., None], self.group)


def find_in_shard(ids: Tensor, vocab_size: int, group: ProcessGroup) -> tuple[Tensor, Tensor]:
    """Each id's row in this rank's shard (0 if it is not there), and whether it is there."""
    size, extra = divmod(vocab_size, group.size())  # the first `extra` shards have one more row
    start, end = (rank * size + min(rank, extra) for rank in (group.rank(), group.rank() + 1))
    is_mine = (start <= ids) & (ids < end)
    return (ids - start) * is_mine, is_mine


def vocab_parallel_cross_entropy(
    logits: Tensor, labels: Tensor, vocab_size: int, group: ProcessGroup
) -> Tensor:
    """The sum of log Σ exp(logits) − logits[label]. It sends three numbers per token, and no logits."""
    largest = all_reduce(logits.detach().amax(-1, keepdim=True), group, dist.ReduceOp.MAX)
    logits = logits - largest  # so that exp cannot overflow
    columns, is_mine = find_in_shard(labels, vocab_size, group)
    target_logit = logits.gather(-1, columns[..., None]).squeeze(-1) * is_mine
    partial_sums = torch.stack([logits.exp().sum(-1), target_logit])
    sum_exp, target_logit = ReduceFromTensorParallelRegion.apply(partial_sums, group)
    return (sum_exp.log() - target_logit).masked_fill(labels == IGNORED, 0).sum()


def apply_tensor_parallel(
    model: Llama,
    group: ProcessGroup,
    f: Mapping = CopyToTensorParallelRegion.apply,
    g: Mapping = ReduceFromTensorParallelRegion.apply,
) -> None:
    """Replace the model's linears and its embedding by this rank's shards."""
    divide(model.config.num_key_value_heads, group.size(), "KV heads")  # no head may be cut
    model.embed_tokens = VocabParallelEmbedding(model.embed_tokens, group, g)
    for layer in model.layers.values():
        attention, mlp = layer.self_attn, layer.mlp
        attention.q_proj = ColumnParallelLinear(attention.q_proj, group)
        attention.k_proj = ColumnParallelLinear(attention.k_proj, group)
        attention.v_proj = ColumnParallelLinear(attention.v_proj, group)
        attention.o_proj = RowParallelLinear(attention.o_proj, group, g)
        mlp.gate_proj = ColumnParallelLinear(mlp.gate_proj, group)
        mlp.up_proj = ColumnParallelLinear(mlp.up_proj, group)
        mlp.down_proj = RowParallelLinear(mlp.down_proj, group, g)
    model.lm_head = ColumnParallelLinear(model.lm_head, group)
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.embed_tokens.weight
    # Every region starts at a norm's output. One f there serves all the linears that read it.
    for module in model.modules():
        if isinstance(module, nn.RMSNorm):
            module.register_forward_hook(lambda norm, inputs, output: f(output, group))
