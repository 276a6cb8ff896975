"""Where a GPU computes in other dtypes than a CPU does."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mplearn.simulator.operations import TorchCall

_is_enabled = torch.is_autocast_enabled
_IN_FLOAT32 = {  # under autocast
    *("softmax", "log_softmax", "softmin", "softplus", "logsumexp", "layer_norm", "group_norm"),
    *("sum", "cumsum", "prod", "cumprod", "norm", "normalize", "renorm", "cosine_similarity"),
    *("pow", "__pow__", "__rpow__", "reciprocal", "__rdiv__", "rsqrt", "exp", "expm1", "erfinv"),
    *("log", "log2", "log10", "log1p", "acos", "asin", "cosh", "sinh", "tan"),
}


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
