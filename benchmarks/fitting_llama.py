"""An ordinary training script for torchrun, with Llama 2 7B's sizes by default.

It knows nothing of mplearn. `fitting.py` and the tests measure it.
"""

import argparse
import contextlib
import math
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Layer(nn.Module):
    def __init__(self, hidden: int, heads: int, mlp: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(hidden), nn.RMSNorm(hidden)
        self.q, self.k, self.v, self.o = (nn.Linear(hidden, hidden, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(hidden, mlp, bias=False) for _ in range(2))
        self.down = nn.Linear(mlp, hidden, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = self.attention_norm(x)
        q, k, v = (
            linear(h).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for linear in (self.q, self.k, self.v)
        )
        q, k = (rotated(each, cos, sin) for each in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return (x * cos + torch.cat([-second, first], dim=-1) * sin).to(x.dtype)


class Llama(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.width, self.recomputes = args.hidden // args.heads, args.checkpointing
        self.embedding = nn.Embedding(args.vocabulary, args.hidden)
        self.layers = nn.ModuleList(
            Layer(args.hidden, args.heads, args.mlp) for _ in range(args.layers)
        )
        self.norm = nn.RMSNorm(args.hidden)
        self.head = nn.Linear(args.hidden, args.vocabulary, bias=False)

    def initialize(self) -> None:
        for parameter in self.parameters():
            if parameter.dim() == 1:
                nn.init.ones_(parameter)
            else:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        rates = 10_000 ** -(torch.arange(0, self.width, 2, device=tokens.device) / self.width)
        angles = torch.arange(tokens.size(1), device=tokens.device).outer(rates).repeat(1, 2)
        x, rope = self.embedding(tokens), (angles.cos(), angles.sin())
        for layer in self.layers:
            x = (
                checkpoint(layer, x, *rope, use_reentrant=False)
                if self.recomputes
                else layer(x, *rope)
            )
        return self.head(self.norm(x))


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    sizes = {"layers": 32, "hidden": 4096, "heads": 32, "mlp": 11008, "vocabulary": 32000}
    for name, default in (sizes | {"tokens": 4096, "batch": 1, "steps": 10_000}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--build-on", choices=["cpu", "cuda", "meta"], default="cpu")
    for name in ("fsdp", "checkpointing", "fused", "float16"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--save")
    return parser.parse_args()


def build(args: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> nn.Module:
    with contextlib.nullcontext() if args.build_on == "cpu" else torch.device(args.build_on):
        model = Llama(args)
    if args.fsdp:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        for module in (*model.layers, model):
            fully_shard(module, mp_policy=policy)
    if args.build_on == "meta":
        model.to_empty(device=device)
    model.initialize()
    return model if args.fsdp else DistributedDataParallel(model.to(device), [device])


def main() -> None:
    args = arguments()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    torch.manual_seed(0)
    dtype = torch.float16 if args.float16 else torch.bfloat16
    model = build(args, device, dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=args.fused or None)
    scaler = torch.amp.GradScaler(init_scale=128.0, enabled=args.float16)
    rows = args.steps * args.batch * dist.get_world_size()
    data = TensorDataset(torch.randint(args.vocabulary, (rows, args.tokens + 1)))
    loader = DataLoader(data, args.batch, sampler=DistributedSampler(data), pin_memory=True)
    for step, (tokens,) in enumerate(loader):
        tokens = tokens.to(device, non_blocking=True)
        with torch.autocast("cuda", dtype):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if not math.isfinite(value := loss.item()):
            raise RuntimeError("The loss has diverged.")
        if dist.get_rank() == 0:
            print(f"step {step}: loss {value:.4f}")
            if args.save:
                torch.save(model.state_dict(), f"{args.save}.tmp")
                os.replace(f"{args.save}.tmp", args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
