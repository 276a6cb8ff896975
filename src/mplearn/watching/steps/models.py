"""The modules that a rank calls, and what they say about its parameters."""

from __future__ import annotations

import weakref
import zlib
from collections import Counter
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mplearn.torch_internals.training_loop import place_in_mesh, plain_name, synchronized_by
from mplearn.watching.steps.history import Steps, Weight, WeightKey


class InUse(NamedTuple):
    parameter: Tensor
    name: str
    layer: str


class Models:
    def __init__(self) -> None:
        self.called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.ddps: weakref.WeakValueDictionary[int, DistributedDataParallel]
        self.ddps = weakref.WeakValueDictionary()
        self.architecture, self.has_dropout = 0, False
        self._keys: Counter[WeightKey] = Counter()

    def roots(self) -> list[nn.Module]:
        return [*self.ddps.values(), *self.called.values()]

    def in_use(self) -> dict[int, InUse]:
        """By the parameter's id. Of several names it takes the longest, which says the most."""
        found: dict[int, InUse] = {}
        for root in self.roots():
            here: dict[int, InUse] = {}
            for path, module in root.named_modules():
                layer = "Embedding" if isinstance(module, nn.Embedding) else type(module).__name__
                for name, parameter in nn.Module.named_parameters(module, path, recurse=False):
                    here.setdefault(id(parameter), InUse(parameter, plain_name(name), layer))
            found |= {
                k: v for k, v in here.items() if k not in found or len(v.name) > len(found[k].name)
            }
        return found

    def describe(self, parameters: dict[int, Tensor], steps: Steps) -> list[Weight]:
        """`parameters` are by their number in the optimizer."""
        if not self._keys:
            modules = [module for root in self.roots() for module in root.modules()]
            text = " ".join(f"{type(m).__name__} {m.extra_repr()}" for m in modules)
            self.architecture = zlib.crc32(text.encode())
            self.has_dropout = any(map(_drops, modules))
        in_use, in_ddp = self.in_use(), self._ddp_ranks()
        weights = []
        for number, parameter in parameters.items():
            _, name, layer = in_use.get(id(parameter), (None, "", ""))
            shape, (shard, replicas) = tuple(parameter.size()), place_in_mesh(parameter)
            key = WeightKey(name or number, shape, parameter.dtype, shard)
            weight = Weight(steps, name, key._replace(copy=self._keys[key]), layer)
            self._keys[key] += 1
            if (ranks := in_ddp.get(id(parameter))) is not None:
                weight.declared_by, weight.replicas, weight.is_local = "DDP", ranks, not ranks
            elif len(replicas) > 1:
                weight.declared_by, weight.replicas = "DTensor", replicas
            weights.append(weight)
        return weights

    def _ddp_ranks(self) -> dict[int, tuple[int, ...]]:
        """No ranks for a parameter that DDP was told to leave alone."""
        found: dict[int, tuple[int, ...]] = {}
        for ddp in self.ddps.values():
            kept_equal, ranks = synchronized_by(ddp)
            for name, parameter in ddp.module.named_parameters():
                if not ranks or name in ddp.parameters_to_ignore:
                    found.setdefault(id(parameter), ())
            found |= dict.fromkeys(map(id, kept_equal), ranks)
        return found


def _drops(module: nn.Module) -> bool:
    rate = (
        getattr(module, "p", 0)
        if "Dropout" in type(module).__name__
        else vars(module).get("dropout")
    )
    return module.training and isinstance(rate, float) and rate > 0
