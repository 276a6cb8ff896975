"""Clip by the global norm. Every element of the model's gradient must count exactly once."""

import torch
import torch.distributed as dist
from torch import nn

from mesh import Mesh
from model import Llama


def unique_parameters(model: Llama, mesh: Mesh) -> dict[str, nn.Parameter]:
    """Over the TP and PP ranks of one replica, these cover the model once."""
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if (hasattr(parameter, "partition_dim") or mesh.tp.rank() == 0)  # TP replicates the norms
        and not (name == "lm_head.weight" and model.config.tie_word_embeddings)  # PP's second copy
    }


def clip_grad_norm(model: Llama, max_norm: float, mesh: Mesh, is_zero: bool) -> None:
    grads = [parameter.grad for parameter in unique_parameters(model, mesh).values()]
    squares = torch.nn.utils.get_total_norm(grads).square()
    # Replicas have the same gradient, unless ZeRO has left each with only its shard of it.
    if not is_zero:
        squares /= mesh.replicas.size()
    dist.all_reduce(squares)
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, squares.sqrt())
