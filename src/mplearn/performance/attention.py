"""Attention that is metered as a GPU's fused kernel, whichever way this machine computes it.

On `meta`, and on a CPU with dropout, torch builds the whole score matrix and saves it for backward.
A GPU does neither. So torch's own code runs here out of the meter's sight, and the meter sees what
a fused kernel keeps: the inputs, the output, and one number for each query.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mplearn.performance.work import attention_flops, bytes_of
from mplearn.torch_internals.hollow import attention_shape, is_hollow, make_hollow
from mplearn.torch_internals.observing import tensors_in, torchs_attention, unfused_attention
from mplearn.torch_internals.operators import unobserved

Count = Callable[[str, int, int], None]  # takes a kernel's name, its FLOPs and the bytes it moves


def fused_attention(
    count: Count,
    has_values: Callable[[], bool],  # whether the rank still computes any
    can_fuse: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    options |= {"dropout_p": dropout_p, "is_causal": is_causal}
    kernels = torch.backends.cuda
    if not can_fuse:
        return unfused_attention(query, key, value, attn_mask, **options)
    if not (kernels.flash_sdp_enabled() or kernels.mem_efficient_sdp_enabled()):
        return torchs_attention(query, key, value, attn_mask, **options)  # sdpa_kernel(MATH)
    return _FusedAttention.apply(query, key, value, attn_mask, options, count, has_values)


class _FusedAttention(torch.autograd.Function):
    """Forward: keep no scores. Backward: compute them again, with the same dropout mask."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        options: dict[str, Any],
        count: Count,
        has_values: Callable[[], bool],
    ) -> Tensor:
        with unobserved():
            ctx.random_state = torch.get_rng_state()
            if has_values():
                values = torchs_attention(query, key, value, mask, **options)
                shape: Sequence[int] = values.shape
            else:
                values, shape = None, attention_shape(query, key, value, mask, **options)
        # Laid out as the query is, so that joining the heads afterwards needs no copy.
        out = _filled(
            torch.empty_like(query) if shape == query.shape else query.new_empty(shape), values
        )
        precision = torch.promote_types(query.dtype, torch.float32)
        log_sum_exp = out.new_empty(out.shape[:-1], dtype=precision)
        tensors = query, key, value, mask, out, log_sum_exp
        ctx.save_for_backward(*tensors)
        ctx.options, ctx.count, ctx.has_values = options, count, has_values
        flops = attention_flops(query, key, out, options["is_causal"], backward=False)
        count("attention", flops, bytes_of(tensors_in(tensors)))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, out, _ = saved = ctx.saved_tensors
        inputs = [query, key, value, mask] if ctx.needs_input_grad[3] else [query, key, value]
        computes = ctx.has_values() and not out.is_meta
        exact = _gradients(ctx, inputs, mask, grad) if computes else [None] * len(inputs)
        gradients = [_filled(torch.empty_like(x), values) for values, x in zip(exact, inputs)]
        flops = attention_flops(query, key, out, ctx.options["is_causal"], backward=True)
        ctx.count("attention_backward", flops, bytes_of(tensors_in([saved, grad, gradients])))
        return *gradients, *[None] * (7 - len(gradients))


def _gradients(ctx: Any, inputs: list[Tensor], mask: Tensor | None, grad: Tensor) -> list[Tensor]:
    with (
        unobserved(),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        torch.set_rng_state(ctx.random_state)
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = torchs_attention(*[*leaves, mask][:4], **ctx.options)
        return list(torch.autograd.grad(out, leaves, grad))


def _filled(tensor: Tensor, values: Tensor | None) -> Tensor:
    """Memory that the meter sees, filled by a copy that it does not."""
    with unobserved():
        if values is None or is_hollow(tensor):
            make_hollow(tensor)
        else:
            tensor.copy_(values)
    return tensor
