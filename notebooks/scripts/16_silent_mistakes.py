"""Train an MLP with DDP or FSDP2, and with one mistake that never hangs or crashes.

    python 16_silent_mistakes.py
    torchrun --standalone --nproc-per-node=2 16_silent_mistakes.py --mistake bypass

It uses NCCL if there is a GPU for each rank, and otherwise gloo on the CPU.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import mplearn

FEATURES, SAMPLES, EPOCHS = 8, 48, 2


def build(flags: argparse.Namespace, device: torch.device) -> nn.Module:
    h = flags.hidden
    blocks = [nn.Sequential(nn.Linear(h, h), nn.GELU()) for _ in range(flags.layers)]
    model = nn.Sequential(nn.Linear(FEATURES, h), *blocks, nn.Linear(h, 1))
    if not flags.fsdp:
        return DistributedDataParallel(model.to(device))
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def train(flags: argparse.Namespace, device: torch.device) -> None:
    torch.manual_seed(0)
    x = torch.randn(SAMPLES, FEATURES)
    data = TensorDataset(x, x.sum(1, keepdim=True).sin())
    sampler = DistributedSampler(data)
    loader = DataLoader(data, flags.batch_size, sampler=sampler)
    model = build(flags, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    forward = model.module if flags.mistake == "bypass" else model
    reduction = "sum" if flags.mistake == "sum" else "mean"
    for epoch in range(EPOCHS):
        if flags.mistake != "epoch":
            sampler.set_epoch(epoch)
        for inputs, targets in loader:
            loss = F.mse_loss(forward(inputs.to(device)), targets.to(device), reduction=reduction)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    if flags.checkpoint:
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), flags.checkpoint)
        if flags.mistake != "race":
            dist.barrier()
        model.load_state_dict(torch.load(flags.checkpoint, map_location=device))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--mistake", choices=["bypass", "epoch", "race", "sum"])
    parser.add_argument("--batch-size", type=int, default=8, help="per rank (default 8)")
    parser.add_argument("--hidden", type=int, default=16, help="hidden size (default 16)")
    parser.add_argument("--layers", type=int, default=1, help="hidden layers (default 1)")
    parser.add_argument("--fsdp", action="store_true", help="use FSDP2 and not DDP")
    parser.add_argument("--checkpoint", type=Path, help="a new file, to save to and load from")
    flags = parser.parse_args()
    if flags.fsdp and (flags.checkpoint or flags.mistake == "bypass"):
        parser.error("--checkpoint and --mistake bypass are for DDP. Leave out --fsdp")
    with mplearn.process_group(timeout=60) as device:
        train(flags, device)


if __name__ == "__main__":
    main()
