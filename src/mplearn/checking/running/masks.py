"""Watch a forward pass for dropout, whether it is torch's or made by hand from random numbers."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mplearn.checking.running.memory import local

_SOURCES = ("rand", "bernoulli", "uniform_", "normal")  # parts of the names of torch's functions
_SURE_BITS = 24  # masks with less chance in them than this may be equal by luck


@dataclass(frozen=True)
class Mask:
    """One use of dropout."""

    call: str
    shape: tuple[int, ...]  # of the tensor that it is applied to
    data: bytes  # a digest of that tensor
    randomness: bytes | None  # a digest of the mask or the generator; None if too small to tell


class MaskWatcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.masks: list[Mask] = []
        self._random: dict[int, Tensor] = {}  # tensors that are made of random numbers alone

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if tensors and ("dropout" in name or "attention" in name):
            return self._fused(name, tensors[0], lambda: func(*args, **kwargs))
        random = [x for x in tensors if id(x) in self._random]
        data = [x for x in tensors if id(x) not in self._random and x.is_floating_point()]
        data = [x for x in data if random and _varies(x)]
        if data and not name.endswith("_as") and name != "to":
            mask = local(random[0])
            randomness = _digest(mask) if _bits(mask) > _SURE_BITS else None
            self.masks.append(Mask(name, tuple(local(data[0]).shape), _digest(data[0]), randomness))
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if random or any(part in name for part in _SOURCES):
            results = result if isinstance(result, tuple | list) else [result]
            self._random |= {id(x): x for x in results if isinstance(x, Tensor)}
        return result

    def _fused(self, name: str, x: Tensor, call: Callable[[], Any]) -> Any:
        """torch shows no mask here, but one state of the generator always gives the same one."""
        data, varies, before = _digest(x), _varies(x), _generator_state(x.device)
        result = call()
        if not _generator_state(x.device).equal(before):
            if varies or not isinstance(result, Tensor):
                self.masks.append(Mask(name, tuple(local(x).shape), data, _digest(before)))
            else:  # dropout of ones, to be used as a mask
                self._random[id(result)] = result
        return result


def _generator_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _varies(x: Tensor) -> bool:
    values = local(x).flatten()
    return bool((values != values[:1]).any())


def _bits(mask: Tensor) -> float:
    """Minus log₂ of the chance that another mask like it comes out the same."""
    shares = mask.unique(return_counts=True)[1] / max(1, mask.numel())
    return float(-shares.square().sum().log2()) * mask.numel() if mask.numel() else 0.0


def _digest(x: Tensor) -> bytes:
    return hashlib.sha256(local(x).double().cpu().numpy().tobytes()).digest()
