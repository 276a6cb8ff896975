"""Read and load a module's state, though under ZeRO-3 no rank has its whole parameters."""

from typing import Any

from torch import Tensor, nn

from .bucket import Bucket
from .zero3 import Zero3Bucket


def whole_state_dict(module: nn.Module, buckets: list[Bucket]) -> dict[str, Tensor]:
    copies: dict[Tensor, Tensor] = {}
    for bucket in buckets:
        if isinstance(bucket, Zero3Bucket):
            bucket.gather()
        copies |= {p: p.detach().to("cpu", copy=True) for p in bucket.parameters}
        if isinstance(bucket, Zero3Bucket):
            bucket.release()
    state = module.state_dict(keep_vars=True)
    for name, x in state.items():
        if isinstance(x, Tensor):  # a module's extra state can be anything
            state[name] = copies[x] if x in copies else x.detach().to("cpu", copy=True)
    return state


def refuse_released_parameters(_module: nn.Module, _prefix: str, keep_vars: bool) -> None:
    if not keep_vars:
        raise ValueError(
            "Under ZeRO-3 no rank has the whole parameters. Call whole_state_dict() on every rank."
        )


def load_shards(
    buckets: list[Zero3Bucket], module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    sharded, given = {p for bucket in buckets for p in bucket.parameters}, {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        values = state.get(prefix + name)
        if parameter in sharded and getattr(values, "shape", None) == parameter.shape:
            # torch then copies the parameter to itself, which does nothing.
            given[parameter], state[prefix + name] = state[prefix + name].detach(), parameter
    for bucket in buckets:
        bucket.release()
        for parameter, elements, place in bucket.fragments():
            if parameter in given:
                bucket.shard[place] = given[parameter].flatten()[elements.start : elements.stop]
