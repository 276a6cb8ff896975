"""A CPU kernel for the GPU's memory-efficient attention.

DTensor and `context_parallel` know how to shard that operator, and not the CPU's own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_FORWARD = "_scaled_dot_product_efficient_attention"


def efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, by way of that operator."""
    if torch.is_autocast_enabled("cpu") and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype("cpu")) for x in (query, key, value))
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(
                ~attn_mask, -torch.inf
            )
        attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:-1], key.size(-2))
    if not enable_gqa and key.size(1) not in (1, query.size(1)):
        raise RuntimeError(
            f"The query has {query.size(1)} heads and the key has {key.size(1)}. Pass enable_gqa=True."
        )
    attend = getattr(torch.ops.aten, _FORWARD)
    return attend(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


@contextlib.contextmanager
def efficient_attention_on_cpu() -> Iterator[None]:
    library: Any = torch._C._dispatch_library("IMPL", "aten", "", __file__, 0)
    try:
        library.impl(_FORWARD, torch._C.DispatchKey.CPU, _forward, False)
        library.impl(f"{_FORWARD}_backward", torch._C.DispatchKey.CPU, _backward, False)
        yield
    finally:
        library.reset()


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    compute_lse: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    with _plain():
        q, k, v = _widened(query, key, value)
        scores = _scores(q, k, bias, is_causal, scale)
        lse = scores.logsumexp(-1)
        seed = torch.randint(2**62, ()) if dropout_p else torch.zeros((), dtype=torch.int64)
        out = (_softmax(scores, lse) * _kept(scores, seed, dropout_p)) @ v
        return _as_on_a_gpu(out, query), lse, seed, torch.zeros_like(seed)


def _backward(
    grad: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    needed: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    """From `out` and `lse` alone, which in ring attention are those of the whole sequence."""
    if grad is None:
        return (None,) * 4
    with _plain():
        q, k, v = _widened(query, key, value)
        scores, grad = _scores(q, k, bias, is_causal, scale), grad.to(q.dtype)
        weights, kept = _softmax(scores, lse), _kept(scores, seed, dropout_p)
        grad_scores = weights * (grad @ v.mT * kept - (grad * out).sum(-1, keepdim=True))
        scaled = grad_scores * _scale(q, scale)
        grad_k, grad_v = (
            x.unflatten(1, (key.size(1), -1)).sum(2)
            for x in (scaled.mT @ q, (weights * kept).mT @ grad)
        )
        grad_bias = grad_scores.to(query.dtype) if bias is not None and needed[3] else None
        return *(_as_on_a_gpu(x, query) for x in (scaled @ k, grad_k, grad_v)), grad_bias


@contextlib.contextmanager
def _plain() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        yield


def _widened(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """In float32 or more, and with a KV head for each query head."""
    dtype, heads = torch.promote_types(query.dtype, torch.float32), query.size(1)
    return [x.to(dtype).repeat_interleave(heads // x.size(1), 1) for x in (query, key, value)]


def _scale(q: Tensor, scale: float | None) -> float:
    return q.size(-1) ** -0.5 if scale is None else scale


def _scores(
    q: Tensor, k: Tensor, bias: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    scores = q @ k.mT * _scale(q, scale) + (0 if bias is None else bias)
    if is_causal:
        scores.masked_fill_(
            scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf
        )
    return scores


def _softmax(scores: Tensor, lse: Tensor) -> Tensor:
    return (scores - lse.nan_to_num(neginf=0.0)[..., None]).exp()  # a row may be masked whole


def _kept(scores: Tensor, seed: Tensor, dropout_p: float) -> Tensor | float:
    if not dropout_p:
        return 1.0
    generator = torch._C.Generator().manual_seed(int(seed))
    return torch.empty_like(scores).bernoulli_(1 - dropout_p, generator=generator) / (1 - dropout_p)


def _as_on_a_gpu(x: Tensor, query: Tensor) -> Tensor:
    """The real kernel stores [batch, sequence, heads, d], and DTensor counts on those strides."""
    return x.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2)
