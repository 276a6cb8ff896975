"""Where a GPU computes in other dtypes than a CPU does."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mplearn.simulator.operations import TorchCall

_is_enabled, _get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
_IN_FLOAT32 = {  # under autocast
    *("softmax", "log_softmax", "softmin", "softplus", "logsumexp", "layer_norm", "group_norm"),
    *("sum", "cumsum", "prod", "cumprod", "norm", "normalize", "renorm", "cosine_similarity"),
    *("pow", "__pow__", "__rpow__", "reciprocal", "__rdiv__", "rsqrt", "exp", "expm1", "erfinv"),
    *("log", "log2", "log10", "log1p", "acos", "asin", "cosh", "sinh", "tan"),
}
_IN_16_BITS = {
    *("linear", "matmul", "__matmul__", "mm", "bmm", "mv", "addmm", "addbmm", "baddbmm", "einsum"),
    *("scaled_dot_product_attention", "conv1d", "conv2d", "conv3d", "prelu"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
}


def autocast_on_meta(op: TorchCall) -> None:
    """torch's autocast leaves meta tensors alone, but here they stand in for a GPU's."""
    if not (_is_enabled("cpu") and op.tensors and op.tensors[0].is_meta):
        return
    if op.name in _IN_16_BITS:
        dtype = _get_dtype("cpu")
    elif op.name in _IN_FLOAT32 or op.name.endswith(("_loss", "cross_entropy", "_with_logits")):
        dtype = torch.float32
    else:
        return

    def cast(x: Tensor) -> Tensor:
        return x.to(dtype) if _is_16_bit(x) or x.dtype == torch.float32 else x

    if op.kwargs.get("out") is None:
        op.args, op.kwargs = tree_map_only(Tensor, cast, (op.args, op.kwargs))


def use_gpu_dtypes(op: TorchCall) -> None:
    if op.name == "histc" and op.args and not op.args[0].is_floating_point():
        op.function = _integer_histc
    elif op.name in _IN_FLOAT32 and _is_enabled("cpu") and op.kwargs.get("out") is None:
        op.args = tuple(arg.float() if _is_16_bit(arg) else arg for arg in op.args)
        op.kwargs = {
            name: arg.float() if _is_16_bit(arg) else arg for name, arg in op.kwargs.items()
        }


def _integer_histc(values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """MoE routers count tokens with it. Only a GPU has it for integers."""
    return values.double().histc(*args, **kwargs).to(values.dtype)


def _is_16_bit(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
