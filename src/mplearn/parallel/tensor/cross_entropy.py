"""Cross-entropy over a sharded vocabulary. The ranks exchange a few numbers per token, and no logits.

With logits z and target t, the loss is log Σ exp(z) − z[t]. Label smoothing ε puts
(1 − ε) z[t] + ε mean(z) in the place of z[t]. Both parts are sums over the vocabulary, so each
rank can find a partial sum from its own shard.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..shards import IGNORE_INDEX, Group
from .embedding import check_tokens, vocabulary_range


def vocab_parallel_cross_entropy(
    logits: Tensor,
    targets: Tensor,
    vocab: int,
    group: Group = None,
    *,
    ignore_index: int = IGNORE_INDEX,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`F.cross_entropy`, for logits [..., this rank's shard of `vocab`] and targets [...].

    The targets and the loss are replicated. 16-bit logits give a float32 loss.
    """
    mine = vocabulary_range(vocab, group)
    if logits.shape != (*targets.shape, len(mine)):
        raise ValueError(
            f"With targets {list(targets.shape)} and a vocabulary of {vocab}, this rank's logits must "
            f"be {[*targets.shape, len(mine)]}, not {list(logits.shape)}."
        )
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}.')
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}.")
    ignored = targets == ignore_index
    targets = targets.masked_fill(ignored, 0)
    check_tokens(targets, vocab)
    losses = _CrossEntropy.apply(logits, targets - mine.start, vocab, label_smoothing, group)
    losses = losses.masked_fill(ignored, 0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (~ignored).sum()


class _CrossEntropy(torch.autograd.Function):
    """Forward: two small all-reduces. Backward: softmax minus target, with no communication."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, columns: Tensor, vocab: int, smoothing: float, group: Group
    ) -> Tensor:
        precision = torch.promote_types(logits.dtype, torch.float32)
        largest = logits.amax(-1, keepdim=True).to(precision)
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
        z = logits - largest  # so that exp cannot overflow. Every rank must subtract the same

        columns = columns.unsqueeze(-1)  # the target's place among this rank's logits
        is_here = (columns >= 0) & (columns < z.size(-1))
        columns = columns.masked_fill(~is_here, 0)
        wanted = (1 - smoothing) * z.gather(-1, columns).masked_fill(~is_here, 0)
        if smoothing:
            wanted += smoothing * z.sum(-1, keepdim=True) / vocab  # of the whole vocabulary

        sums = torch.stack([z.exp_().sum(-1, keepdim=True), wanted])
        dist.all_reduce(sums, group=group)
        total, wanted = sums
        ctx.save_for_backward(z.div_(total), columns, is_here)  # this rank's shard of the softmax
        ctx.vocab, ctx.smoothing = vocab, smoothing
        return (total.log() - wanted).squeeze(-1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        softmax, columns, is_here = ctx.saved_tensors
        grad_logits = softmax - ctx.smoothing / ctx.vocab
        grad_logits.scatter_add_(-1, columns, (ctx.smoothing - 1) * is_here.to(softmax.dtype))
        return grad_logits.mul_(grad.unsqueeze(-1)), None, None, None, None
