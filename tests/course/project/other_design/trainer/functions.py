"""The autograd functions that communicate. Activations are [sequence, batch, hidden]."""

import torch
import torch.distributed as dist


class ColumnLinear(torch.autograd.Function):
    """With SP it saves only the input's shard, and all-gathers it again in backward."""

    @staticmethod
    def forward(ctx, x, weight, topo):
        ctx.topo = topo
        ctx.save_for_backward(x, weight)
        return (topo.tp.all_gather(x) if topo.sp else x) @ weight

    @staticmethod
    def backward(ctx, grad):
        (x, weight), tp, sp = ctx.saved_tensors, ctx.topo.tp, ctx.topo.sp
        x = tp.all_gather(x) if sp else x
        grad_x = (tp.reduce_scatter if sp else tp.all_reduce)(grad @ weight.T)
        return grad_x, x.flatten(0, 1).T @ grad.flatten(0, 1), None


class SumPartials(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, topo):
        ctx.topo = topo
        return topo.tp.reduce_scatter(x) if topo.sp else topo.tp.all_reduce(x.clone())

    @staticmethod
    def backward(ctx, grad):
        return ctx.topo.tp.all_gather(grad) if ctx.topo.sp else grad, None


class VocabParallelCrossEntropy(torch.autograd.Function):
    """Each token's loss. Columns from `vocab` on are padding."""

    @staticmethod
    def forward(ctx, logits, labels, vocab, tp):
        ids = torch.arange(logits.size(-1), device=logits.device) + tp.rank * logits.size(-1)
        logits = logits.masked_fill(ids >= vocab, -torch.inf)
        logits -= tp.all_reduce(logits.amax(-1), dist.ReduceOp.MAX)[..., None]
        hit, exp = labels[..., None] == ids, logits.exp()
        total, target = tp.all_reduce(torch.stack([exp.sum(-1), logits.where(hit, 0).sum(-1)]))
        ctx.save_for_backward((exp / total[..., None] - hit.float()) * (labels >= 0)[..., None])
        return (total.log() - target) * (labels >= 0)

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] * grad[..., None], None, None, None


def shift(x, cp):
    """Send to the next rank of the ring. Even ranks send first, and odd ranks receive first."""
    out = torch.empty_like(x)
    calls = [(dist.send, x, cp.rank + 1), (dist.recv, out, cp.rank - 1)]
    for call, tensor, peer in reversed(calls) if cp.rank % 2 else calls:
        call(tensor, cp.ranks[peer % cp.size], cp.group)
    return out


def attention_scores(q, k, diagonal):
    scores = q @ k.mT * q.size(-1) ** -0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(future, -torch.inf) if diagonal else scores


class RingAttention(torch.autograd.Function):
    """Contiguous shards. q is [batch, KV heads, queries, tokens, dim], and kv stacks k and v."""

    @staticmethod
    def forward(ctx, q, kv, cp):
        block, out = kv, torch.zeros_like(q)
        lse = torch.full_like(q[..., :1], -torch.inf)
        for hop in range(cp.size):
            block = shift(block, cp) if hop else block
            if hop <= cp.rank:
                scores = attention_scores(q, block[0], hop == 0)
                merged = lse.logaddexp(scores.logsumexp(-1, keepdim=True))
                out, lse = out * (lse - merged).exp() + (scores - merged).exp() @ block[1], merged
        ctx.cp = cp
        ctx.save_for_backward(q, kv, out, lse)
        return out

    @staticmethod
    def backward(ctx, grad):
        (q, block, out, lse), cp = ctx.saved_tensors, ctx.cp
        grad_q, grad_kv = torch.zeros_like(q), torch.zeros_like(block)
        delta = (grad * out).sum(-1, keepdim=True)
        for hop in range(cp.size):
            block = shift(block, cp) if hop else block
            if hop <= cp.rank:
                probs = (attention_scores(q, block[0], hop == 0) - lse).exp()
                grad_scores = probs * (grad @ block[1].mT - delta) * q.size(-1) ** -0.5
                grad_q += grad_scores @ block[0]
                grad_kv += torch.stack([grad_scores.mT @ q, probs.mT @ grad]).sum(3, keepdim=True)
            grad_kv = shift(grad_kv, cp)
        return grad_q, grad_kv, None
