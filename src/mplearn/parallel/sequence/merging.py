"""Online softmax: attention over two blocks of keys, from attention over each."""

import torch
from torch import Tensor


def merge_blocks(
    out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs are [..., queries, d], and `lse`, each query's log Σ exp(score), is [..., queries].

    Each output is a mean of its own block's values. The mean over both weighs them by their sums,
    Z and Z', and Z' / (Z + Z') = sigmoid(log Z' − log Z), which cannot overflow.
    """
    share = torch.sigmoid(block_lse - lse)
    share = share.masked_fill(block_lse.isneginf(), 0)  # with no key in either: −∞ + ∞ is NaN
    merged = torch.lerp(out, block_out.to(out.dtype), share.unsqueeze(-1))
    return merged, torch.logaddexp(lse, block_lse)
