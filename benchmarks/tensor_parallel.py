"""Two transformer layers, forward and backward on 2 ranks, beside DTensor's `parallelize_module`.

python benchmarks/tensor_parallel.py [--backend gloo|nccl]
"""

from __future__ import annotations

import argparse
import copy
import itertools
from collections.abc import Callable

import torch
import torch.distributed as dist
from ranks import show, slowest_ranks_medians
from timing import describe_machine
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import mplearn
from mplearn.models import GPTConfig, Transformer, parallelize
from mplearn.parallel import take_shard

RANKS, LAYERS, HEADS, BATCH, LENGTH = 2, 2, 8, 4, 64
HIDDEN_SIZES = 128, 512


def with_dtensor(whole: Transformer, sequence_parallel: bool) -> nn.Module:
    model = copy.deepcopy(whole)
    mesh = init_device_mesh(mplearn.device().type, (RANKS,))
    between = Shard(1) if sequence_parallel else Replicate()
    for layer in model.layers:
        # DTensor cuts a matrix as one block, so put each rank's Q, K and V side by side first.
        for fused in (layer.attention.qkv.weight, layer.attention.qkv.bias):
            fused.data = fused.data.unflatten(0, (3, RANKS, -1)).transpose(0, 1).flatten(0, 2)
        layer.attention.heads = layer.attention.key_heads = HEADS // RANKS
        columns = {"attention.qkv", "mlp.up"}
        plan = {name: ColwiseParallel(input_layouts=between) for name in sorted(columns)}
        plan |= {
            name: RowwiseParallel(output_layouts=between) for name in ("attention.out", "mlp.down")
        }
        if sequence_parallel:
            plan |= {name: SequenceParallel() for name in ("attention_norm", "mlp_norm")}
        parallelize_module(layer, mesh, plan)
    return model


def without_communication(whole: Transformer, sequence_parallel: bool) -> nn.Module:
    """Plain layers of one rank's sizes. Their numbers mean nothing."""
    model = copy.deepcopy(whole)
    h = whole.layers[0].attention.out.out_features
    for layer in model.layers:
        layer.attention.heads = layer.attention.key_heads = HEADS // RANKS
        layer.attention.qkv, layer.mlp.up = (nn.Linear(h, k * h // RANKS) for k in (3, 4))
        layer.attention.out, layer.mlp.down = (nn.Linear(k * h // RANKS, h) for k in (1, 4))
        for half in (layer.attention, layer.mlp) if sequence_parallel else ():
            half.register_forward_pre_hook(lambda _, x: (x[0].repeat(1, RANKS, 1), *x[1:]))
            half.register_forward_hook(lambda _, x, y: y[:, : LENGTH // RANKS])
    return model.to(mplearn.device())


def step_of(model: nn.Module, x: Tensor) -> Callable[[], Tensor]:
    def step() -> Tensor:
        model.zero_grad()
        leaf = x.detach().requires_grad_()
        model(leaf).square().sum().backward()
        for parameter in model.parameters():  # DTensor leaves the norms' sums for the optimizer
            if isinstance(parameter, DTensor) and parameter.grad.placements != parameter.placements:
                parameter.grad.redistribute(placements=parameter.placements).to_local().sum()
        return leaf.grad + 0  # which waits for it

    return step


def contest(hidden: int, sequence_parallel: bool, rounds: int) -> dict[str, float]:
    torch.manual_seed(0)
    whole = Transformer(GPTConfig(hidden=hidden, heads=HEADS, layers=LAYERS)).to(mplearn.device())
    x = torch.randn(BATCH, LENGTH, hidden).to(mplearn.device())
    x = take_shard(x, 1) if sequence_parallel else x
    ours = parallelize(whole, dist.group.WORLD, sequence_parallel=sequence_parallel, length=LENGTH)
    steps = {
        "mplearn": step_of(ours, x),
        "DTensor": step_of(with_dtensor(whole, sequence_parallel), x),
        "no communication": step_of(without_communication(whole, sequence_parallel), x),
    }
    torch.testing.assert_close(steps["mplearn"](), steps["DTensor"](), rtol=1e-3, atol=1e-3)
    return slowest_ranks_medians(steps, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--rounds", type=int, default=60)
    flags = parser.parse_args()
    describe_machine()
    for sequence_parallel, hidden in itertools.product([False, True], HIDDEN_SIZES):
        print(
            f"hidden size {hidden}, {'tensor and sequence' if sequence_parallel else 'tensor'} parallel"
        )
        arguments = hidden, sequence_parallel, flags.rounds
        times = mplearn.run(contest, RANKS, arguments, flags.backend, None, trace=False).results[0]
        show(times, flags.rounds)
        for other in ("no communication", "DTensor"):
            print(f"mplearn's time over {other}: {times['mplearn'] / times[other]:.3g}")
        print()


if __name__ == "__main__":
    main()
