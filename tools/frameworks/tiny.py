"""What the programs share: small models, their data, and one way to print a result.

Weights and data are drawn on the CPU, so they are the same with and without GPUs.
"""

import os
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import TensorDataset

STEPS = 3
BATCH = 4  # for each data-parallel rank
LR = 0.1  # for SGD, because Adam would hide a gradient of the wrong scale
VOCABULARY = 64
LENGTH = 16


def mlp() -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4)
    )


def regression_data(replicas: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(1)
    rows = STEPS * BATCH * replicas
    return TensorDataset(*(torch.randn(rows, width, generator=generator) for width in (16, 4)))


def token_data(replicas: int, length: int = LENGTH) -> Tensor:
    generator = torch.Generator().manual_seed(1)
    return torch.randint(VOCABULARY, (STEPS * BATCH * replicas, length), generator=generator)


def llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    return LlamaForCausalLM(config)


def start_process_group() -> torch.device:
    """NCCL where there are GPUs, and gloo where there are none."""
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def checksum(weights: Iterable[Tensor]) -> float:
    """Each position has its own factor, so that shards in the wrong order change the sum."""
    values = torch.cat([weight.detach().cpu().double().flatten() for weight in weights])
    return float(values @ torch.arange(len(values), dtype=torch.float64, device="cpu").cos())


def report(name: str, value: Tensor | float | torch.device, rank: int | None = None) -> None:
    """Print a line such as `result: rank 1 loss 0 = 0.93;`."""
    if isinstance(value, torch.device):
        text = value.type
    else:
        text = repr(value.item() if isinstance(value, Tensor) else value)
    print(f"result: rank {os.environ['RANK'] if rank is None else rank} {name} = {text};")
