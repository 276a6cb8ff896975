"""ZeRO-1 (Rajbhandari et al. 2020, arXiv 1910.02054), which is Megatron's distributed optimizer.

Replicas would all keep the same Adam moments, and compute the same update. Instead each updates one
shard of the parameters. DP's all-reduce is cut into its two halves, and the step goes between them:

    reduce-scatter the gradients ──► AdamW on the shard ──► all-gather the parameters
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from collectives import all_gather, all_gather_single, reduce_scatter_single

MOMENTS = "exp_avg", "exp_avg_sq"


class DistributedOptimizer:
    """The parameters become views of one flat buffer, and their gradients of another.

    A rank's shard is one of n equal parts of a buffer, so it may end in the middle of a parameter.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], group: ProcessGroup, lr: float) -> None:
        self.parameters, self.group = list(parameters), group
        self.param_buffer = self.flatten(parameter.detach() for parameter in self.parameters)
        self.grad_buffer = torch.zeros_like(self.param_buffer)
        views = zip(self.unflatten(self.param_buffer), self.unflatten(self.grad_buffer))
        for parameter, (data, grad) in zip(self.parameters, views):
            parameter.data, parameter.grad = data, grad
        self.shard = self.own_shard(self.param_buffer)
        self.shard.grad = self.own_shard(self.grad_buffer)
        self.adamw = torch.optim.AdamW([self.shard], lr=lr)

    def zero_grad(self) -> None:
        self.grad_buffer.zero_()  # backward then adds to it in place

    def reduce_scatter_gradients(self) -> None:
        """Afterwards `.grad` is complete within this rank's shard, and zero outside it."""
        total = torch.empty_like(self.shard)
        reduce_scatter_single(total, self.grad_buffer, group=self.group)
        self.grad_buffer.zero_()
        self.shard.grad.copy_(total)

    def step(self) -> None:
        self.adamw.step()
        all_gather_single(self.param_buffer, self.shard.clone(), group=self.group)

    def state_dict(self) -> dict[str, Any]:
        """What a plain AdamW would have, so that a checkpoint need not know about ZeRO."""
        if not (state := self.adamw.state.get(self.shard)):
            return {"state": {}}
        first, second = (self.unflatten(all_gather(state[key], 0, self.group)) for key in MOMENTS)
        states = [
            {"step": state["step"], **dict(zip(MOMENTS, pair))} for pair in zip(first, second)
        ]
        return {"state": dict(enumerate(states))}

    def load_state_dict(self, plain: dict[str, Any]) -> None:
        states = list(plain["state"].values())
        own = {key: self.own_shard(self.flatten(s[key] for s in states)).clone() for key in MOMENTS}
        self.adamw.load_state_dict(self.adamw.state_dict() | {"state": {0: states[0] | own}})

    def flatten(self, tensors: Iterable[Tensor]) -> Tensor:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        return F.pad(flat, (0, -len(flat) % self.group.size()))  # the collectives need equal shards

    def unflatten(self, flat: Tensor) -> list[Tensor]:
        sizes = [parameter.numel() for parameter in self.parameters]
        return [x.view_as(p) for x, p in zip(flat[: sum(sizes)].split(sizes), self.parameters)]

    def own_shard(self, flat: Tensor) -> Tensor:
        return flat.chunk(self.group.size())[self.group.rank()]
