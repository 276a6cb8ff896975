"""What the watches add to a simulated training run: `watch=True` against `watch=False`."""

from __future__ import annotations

import argparse
import functools

import torch
import torch.distributed as dist
from timing import describe_machine, interleaved_medians
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import mplearn


def train(hidden: int, layers: int, steps: int) -> None:
    torch.manual_seed(0)
    blocks = [part for _ in range(layers) for part in (nn.Linear(hidden, hidden), nn.Tanh())]
    model = DistributedDataParallel(nn.Sequential(*blocks).to(mplearn.device()))
    optimizer = torch.optim.AdamW(model.parameters())
    data = TensorDataset(torch.randn(8 * steps * dist.get_world_size(), hidden))
    for (x,) in DataLoader(data, 8, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        model(x.to(mplearn.device())).square().mean().backward()
        optimizer.step()


# Hidden size, layers and steps; and how the ranks run.
RUNS = {
    "tiny, 10 steps": ((16, 2, 10), {"gpus": True}),
    "tiny, 40 steps": ((16, 2, 40), {"gpus": True}),
    "tiny, 40 steps, no simulated GPUs": ((16, 2, 40), {}),
    "tiny, 40 steps, processes": ((16, 2, 40), {"gpus": True, "processes": True}),
    "2M parameters, 5 steps": ((512, 8, 5), {"gpus": True}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=51)  # many short ones, against noise
    rounds = parser.parse_args().rounds
    describe_machine()
    for name, (sizes, options) in RUNS.items():
        print(f"DDP on 2 ranks: {name}")
        run = functools.partial(mplearn.run, train, 2, args=sizes, **{"processes": False} | options)
        contenders = {f"watch={on}": functools.partial(run, watch=on) for on in (True, False)}
        watched, plain = interleaved_medians(contenders, rounds).values()
        print(f"  ratio {watched / plain:.2f}\n")


if __name__ == "__main__":
    main()
