"""Answer a program's calls that seed, save and make the generators of its GPUs."""

from __future__ import annotations

import contextlib
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mplearn.simulator.devices import Devices
from mplearn.simulator.gpu_rng import CudaGenerator
from mplearn.torch_internals.patching import patched
from mplearn.tracing.locations import owner_of

_host = torch.default_generator
_fork_rng = torch.random.fork_rng


def _of(devices: Devices, device: Any = None) -> CudaGenerator:
    return devices.rng[devices.index(device)]


def _manual_seed(devices: Devices, seed: int) -> None:
    _of(devices).manual_seed(int(seed))


def _set_state(devices: Devices, new_state: Tensor, device: Any = None) -> None:
    _of(devices, device).set_state(new_state)


def _set_all_states(devices: Devices, new_states: Sequence[Tensor]) -> None:
    for gpu, state in enumerate(new_states):
        _set_state(devices, state, gpu)


def _is_called_by_torch() -> bool:
    return owner_of(sys._getframe(3).f_code.co_filename) == "torch"  # past the replacement


def _get_host_state(devices: Devices) -> Tensor:
    """torch's own code, such as `checkpoint`, sees CPU tensors, so for it this state stands for all."""
    state = _host.get_state()
    if _is_called_by_torch():
        vars(state)["gpus"] = devices.rng.save()
    return state


def _set_host_state(devices: Devices, new_state: Tensor) -> None:
    _host.set_state(new_state)
    if gpus := getattr(new_state, "gpus", None):
        devices.rng.restore(gpus)


@contextlib.contextmanager
def _forked(devices: Devices, gpus: Sequence[Any]) -> Iterator[None]:
    states = [(each, each.get_state()) for each in (_host, *(_of(devices, gpu) for gpu in gpus))]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def _fork(
    rank: Devices, /, devices: Any = None, enabled: bool = True, *args: Any, **kwargs: Any
) -> contextlib.AbstractContextManager[Any]:
    if _is_called_by_torch() or not enabled or kwargs.get("device_type") == "meta":
        return _fork_rng([], enabled, *args, **kwargs)
    gpus = range(rank.count) if devices is None else devices
    return _forked(rank, () if kwargs.get("device_type") == "cpu" else gpus)


_CUDA: dict[str, Callable[..., Any]] = {
    "get_rng_state": lambda devices, device=None: _of(devices, device).get_state(),
    "get_rng_state_all": lambda devices: [
        _of(devices, i).get_state() for i in range(devices.count)
    ],
    "set_rng_state": _set_state,
    "set_rng_state_all": _set_all_states,
    "manual_seed": _manual_seed,
    "manual_seed_all": lambda devices, seed: devices.rng.manual_seed_all(seed),
    "seed": lambda devices: _manual_seed(devices, secrets.randbits(53)),
    "seed_all": lambda devices: devices.rng.manual_seed_all(secrets.randbits(53)),
    "initial_seed": lambda devices: _of(devices).initial_seed(),
}

# Each answer takes the rank's devices, then the call's own arguments.
ANSWERS: list[tuple[Any, str, Callable[..., Any]]] = [
    *((module, *answer) for module in (torch.cuda, torch.cuda.random) for answer in _CUDA.items()),
    (torch, "get_rng_state", _get_host_state),
    (torch, "set_rng_state", _set_host_state),
    (torch.random, "fork_rng", _fork),
]


@contextlib.contextmanager
def generator_classes(current: Callable[[], Devices | None]) -> Iterator[None]:
    real: Any = torch.Generator

    class StandsForBoth(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real) if cls is Generator else cls in type(instance).__mro__

    class Generator(real, metaclass=StandsForBoth):
        def __new__(cls, device: Any = "cpu") -> Any:
            if (devices := current()) and torch.device(device).type == "cuda":
                return CudaGenerator(devices.index(device))
            return real.__new__(real if cls is Generator else cls, device)

    class DefaultGenerators(Sequence[CudaGenerator]):
        def __len__(self) -> int:
            return devices.count if (devices := current()) else 0

        def __getitem__(self, index: Any) -> Any:
            devices = current()
            assert devices
            return devices.rng[range(devices.count)[index]]

    with (
        patched(torch, "Generator", Generator),
        patched(torch.cuda, "default_generators", DefaultGenerators()),
    ):
        yield
