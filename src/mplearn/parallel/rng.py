"""The RNG state of a device's default generator, which is the one that dropout draws from."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


def rng_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def set_rng_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the CPU's and this device's. `torch.manual_seed` would seed every GPU's."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def borrowed_generators(device: torch.device) -> AbstractContextManager[Any]:
    """After the block, the CPU's and this device's are as they were before it."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])
