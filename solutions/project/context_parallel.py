"""Context parallelism (CP), with ring attention (Liu et al. 2023, arXiv 2310.01889).

Each rank runs the whole model on a shard of the sequence. Only attention needs other ranks' tokens.
The queries stay where they are, and the blocks of keys and values (KV) go round a ring.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mesh import divide
from model import Llama


def zigzag_positions(positions: Tensor, group: ProcessGroup) -> Tensor:
    """Of 2n chunks, rank r gets the r-th and the r-th from the end, so all have the same work."""
    chunks = positions.split(divide(len(positions), 2 * group.size(), "tokens"))
    return torch.cat([chunks[group.rank()], chunks[-1 - group.rank()]])


def visible(rank: int, owner: int, tokens: int) -> tuple[slice, slice]:
    """Which of this rank's queries come after which of the owner's keys."""
    everything, early, late = slice(None), slice(tokens // 2), slice(tokens // 2, None)
    if owner < rank:
        return everything, early
    if owner > rank:
        return late, everything
    return everything, everything  # under the causal mask


def start_passing(block: Tensor, group: ProcessGroup) -> Callable[[], Tensor]:
    """Send a block to the next rank. Call the result to wait for the previous rank's block."""
    rank, n, arriving = group.rank(), group.size(), torch.empty_like(block)
    send = dist.P2POp(dist.isend, block, group=group, group_peer=(rank + 1) % n)
    receive = dist.P2POp(dist.irecv, arriving, group=group, group_peer=(rank - 1) % n)
    works = dist.batch_isend_irecv([send, receive])  # apart, the two would deadlock on NCCL

    def wait() -> Tensor:
        for work in works:
            work.wait()
        return arriving

    return wait


def attention_scores(q: Tensor, k: Tensor, is_causal: bool) -> Tensor:
    scores = (q * q.size(-1) ** -0.5) @ k.mT
    if is_causal:
        scores += scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
    return scores


class RingAttention(torch.autograd.Function):
    """`q` is [batch, KV heads, queries per KV head, tokens, d], and `kv` is [2, batch, KV heads, 1, …].

    A real trainer gives each block to a fused kernel, which never stores the scores.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, group: ProcessGroup) -> Tensor:
        rank, n, block = group.rank(), group.size(), kv
        out = torch.zeros_like(q)
        lse = torch.full_like(q[..., :1], -torch.inf)  # log Σ exp(score), over the keys so far
        for hop in range(n):
            if hop < n - 1:
                next_block = start_passing(block, group)  # it travels while we compute
            rows, columns = visible(rank, (rank - hop) % n, q.size(-2))
            k, v = block[..., columns, :]
            scores = attention_scores(q[..., rows, :], k, is_causal=hop == 0)
            # Online softmax: rescale the output so far to the new sum, and add this block's part.
            new_lse = torch.logaddexp(lse[..., rows, :], scores.logsumexp(-1, keepdim=True))
            out[..., rows, :] *= (lse[..., rows, :] - new_lse).exp()
            out[..., rows, :] += (scores - new_lse).exp() @ v
            lse[..., rows, :] = new_lse
            if hop < n - 1:
                block = next_block()
        ctx.save_for_backward(q, kv, out, lse)  # no scores, and no other rank's block
        ctx.group = group
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None]:
        (q, block, out, lse), group = ctx.saved_tensors, ctx.group
        rank, n = group.rank(), group.size()
        grad_q, grad_block = torch.zeros_like(q), torch.zeros_like(block)
        delta = (grad_out * out).sum(-1, keepdim=True)  # the part of softmax's backward for a row
        for hop in range(n):
            if hop < n - 1:
                next_block = start_passing(block, group)
            rows, columns = visible(rank, (rank - hop) % n, q.size(-2))
            k, v = block[..., columns, :]
            queries, grad_rows = q[..., rows, :], grad_out[..., rows, :]
            weights = (attention_scores(queries, k, is_causal=hop == 0) - lse[..., rows, :]).exp()
            grad_scores = weights * (grad_rows @ v.mT - delta[..., rows, :]) * q.size(-1) ** -0.5
            grad_q[..., rows, :] += grad_scores @ k
            grad_block[0, ..., columns, :] += (grad_scores.mT @ queries).sum(2, keepdim=True)
            grad_block[1, ..., columns, :] += (weights.mT @ grad_rows).sum(2, keepdim=True)
            if hop < n - 1:
                block = next_block()
            # A block's gradient follows the block, and takes one more hop to get back to its owner.
            grad_block = start_passing(grad_block, group)()
        return grad_q, grad_block, None


def apply_context_parallel(model: Llama, group: ProcessGroup) -> None:
    def ring_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Several query heads share each KV head by broadcasting, so no copy of it travels.
        q, kv = q.unflatten(1, (k.size(1), -1)), torch.stack([k, v]).unsqueeze(3).contiguous()
        return RingAttention.apply(q, kv, group).flatten(1, 2)

    for layer in model.layers.values():
        layer.self_attn.core_attention = ring_attention
