"""Put parallel parts into the one-device GPT. Its `forward` methods stay as they are."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch import nn

from mplearn.models.gpt import GPT, Embeddings
from mplearn.models.parts import (
    CONTEXT_METHODS,
    ContextAttention,
    ContextLoss,
    OwnTokens,
    VocabParallelLoss,
    sum_gradients_over,
)
from mplearn.models.transformer import MLP, SelfAttention, Transformer, TransformerLayer
from mplearn.parallel import (
    ColumnParallelLinear,
    ParallelSelfAttention,
    RandomStream,
    RowParallelLinear,
    SequenceParallelNorm,
    StreamDropout,
    VocabParallelEmbedding,
)
from mplearn.parallel.modules import ParallelModule
from mplearn.parallel.sequence import sequence_indices
from mplearn.parallel.shards import rank_and_size

_KNOWN = GPT, Embeddings, Transformer, TransformerLayer, SelfAttention, MLP


def parallelize(
    module: nn.Module,
    tensor: dist.ProcessGroup | None = None,
    *,
    sequence_parallel: bool = False,
    context: dist.ProcessGroup | None = None,
    context_method: str = "ring",
    zigzag: bool = False,
    length: int | None = None,
    seed: int = 0,
    sum_gradients: bool = True,
) -> Any:
    """This rank's share of a GPT, or of one of its parts. `module` is left as it was.

    tensor: the group that shares out the heads, the MLP and the vocabulary. If no group at all is
        named, this is the default group.
    sequence_parallel: between its pairs of layers, that group also shares out the tokens.
    context: the group that shares out the tokens throughout, in `zigzag` or contiguous pieces.
    context_method: how attention then reaches the other tokens: "ring" or "ulysses".
    length: that of every sequence, if it is known. The ranks then need not exchange their sizes.
    seed: of the dropout masks. Ranks that are given different batches should have different ones.
    sum_gradients: False leaves the sum over `context` to you, to do with that over data replicas.
    """
    if not isinstance(module, _KNOWN):
        names = ", ".join(kind.__name__ for kind in _KNOWN)
        raise ValueError(f"parallelize takes mplearn's {names}, not a {type(module).__name__}.")
    if any(isinstance(part, ParallelModule) for part in module.modules()):
        raise ValueError("This module is parallel already. Name all the groups in one call.")
    if context_method not in CONTEXT_METHODS:
        raise ValueError(f'context_method must be "ring" or "ulysses", not {context_method!r}.')
    if tensor is None and context is None:
        tensor = dist.group.WORLD
    if sequence_parallel and tensor is None:
        raise ValueError("sequence_parallel works on the tensor group. Pass tensor=group too.")
    if zigzag and context is None:
        raise ValueError(
            "zigzag is a way to split tokens over the context group. Pass context= too."
        )

    share: nn.Module = copy.deepcopy(module)
    plan = _Plan(tensor, sequence_parallel, length, (seed,))
    if context is not None:
        rank, ranks = rank_and_size(context)
        own_length = length and len(sequence_indices(length, rank, ranks, zigzag))
        plan = replace(plan, length=own_length, key=(seed, rank))
    if tensor is not None:
        share = _split_weights(share, plan)
    _use_streams(share, plan)
    if context is not None:
        _split_tokens(share, plan, context, context_method, zigzag, length)
        if sum_gradients:
            sum_gradients_over(share, context)
    for part in share.modules():
        part.training = module.training
    return share


@dataclass(frozen=True)
class _Plan:
    group: dist.ProcessGroup | None  # the tensor group
    sequence_parallel: bool
    length: int | None  # of the sequences that the tensor group sees
    key: tuple[int, ...]  # of the streams that the tensor group shares

    def stream(self, name: str, separate: bool) -> RandomStream:
        """Each dropout has its own, so that its masks do not depend on what else a rank runs."""
        rank = [dist.get_rank(self.group)] if separate and self.group is not None else []
        return RandomStream(*self.key, name, *rank)

    def options(self, **more: Any) -> dict[str, Any]:
        return {"group": self.group, "sequence_parallel": self.sequence_parallel, **more}


def _split_weights(module: Any, plan: _Plan, name: str = "") -> nn.Module:
    if isinstance(module, SelfAttention):
        options = plan.options(length=plan.length, stream=plan.stream(name, separate=True))
        return ParallelSelfAttention.from_attention(module, **options)
    if isinstance(module, nn.LayerNorm) and plan.sequence_parallel:
        return SequenceParallelNorm(module, plan.group)

    for child_name, child in module.named_children():
        setattr(module, child_name, _split_weights(child, plan, f"{name}.{child_name}"))
    part: Any = module
    if isinstance(module, MLP):
        part.up = ColumnParallelLinear.from_linear(part.up, **plan.options(length=plan.length))
        part.down = RowParallelLinear.from_linear(part.down, **plan.options())
    elif isinstance(module, Embeddings):
        part.token = VocabParallelEmbedding.from_embedding(part.token, plan.group)
        if plan.sequence_parallel:
            part.dropout = nn.Sequential(OwnTokens(plan.group), part.dropout)
    elif isinstance(module, GPT):
        part.head = ColumnParallelLinear.from_linear(part.head, **plan.options(length=plan.length))
        if module.config.tied:
            part.head.weight = part.embedding.token.weight
        part.loss = VocabParallelLoss(module.config.vocab, plan.group)
    return module


def _use_streams(module: nn.Module, plan: _Plan) -> None:
    """These dropouts see replicated tensors, unless sequence parallelism has sharded them."""
    for name, part in list(module.named_modules()):
        if isinstance(part, nn.Dropout):
            stream = plan.stream(name, separate=plan.sequence_parallel)
            module.set_submodule(name, StreamDropout(part.p, stream))


def _split_tokens(
    module: nn.Module,
    plan: _Plan,
    group: dist.ProcessGroup,
    method: str,
    zigzag: bool,
    length: int | None,
) -> None:
    for name, part in list(module.named_modules()):
        if isinstance(part, SelfAttention | ParallelSelfAttention):
            stream = plan.stream(f"{name}.attend", separate=True)
            part.attend = ContextAttention(method, group, zigzag, length, stream)
        elif isinstance(part, Embeddings):
            part.own_tokens = OwnTokens(group, zigzag, dim=-1)
        elif isinstance(part, GPT):
            part.loss = ContextLoss(part.loss, OwnTokens(group, zigzag, dim=-1))
