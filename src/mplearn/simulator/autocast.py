"""Autocast runs more operations in float32 on a GPU than on a CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from mplearn.simulator.operations import TorchCall

_is_enabled = torch.is_autocast_enabled
_IN_FLOAT32 = {
    *("softmax", "log_softmax", "softmin", "softplus", "logsumexp", "layer_norm", "group_norm"),
    *("sum", "cumsum", "prod", "cumprod", "norm", "normalize", "renorm", "cosine_similarity"),
    *("pow", "__pow__", "__rpow__", "reciprocal", "__rdiv__", "rsqrt", "exp", "expm1", "erfinv"),
    *("log", "log2", "log10", "log1p", "acos", "asin", "cosh", "sinh", "tan"),
}


def upcast(op: TorchCall) -> None:
    """Give the call float32 arguments, if a GPU's autocast would."""
    if op.name in _IN_FLOAT32 and _is_enabled("cpu") and op.kwargs.get("out") is None:
        op.args = tuple(arg.float() if _is_16_bit(arg) else arg for arg in op.args)
        op.kwargs = {
            name: arg.float() if _is_16_bit(arg) else arg for name, arg in op.kwargs.items()
        }


def _is_16_bit(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
