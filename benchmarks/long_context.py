"""What communication costs Ulysses and ring attention, on 2 ranks.

python benchmarks/long_context.py [--backend nccl] [--rounds N]

One causal sequence of 4,096 tokens, with 12 heads of dimension 64 as in GPT-2, forward and backward:
float32 on one thread a rank, or bfloat16 on GPUs. "No communication" gives a rank's share of the
scores to `scaled_dot_product_attention`, on both ranks at once. It does not pack, reorder or merge
anything, so all of that counts against the method. Each time is the slower rank's.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import slowest_ranks_medians
from timing import describe_machine
from torch import Tensor

import mplearn
from mplearn.parallel.sequence import ring_attention, ulysses_attention

RANKS, TOKENS, HEADS, HEAD_DIM = 2, 4096, 12, 64
SHARD = TOKENS // RANKS
ALONE = "one rank, scaled_dot_product_attention"


def step(
    attend: Callable[..., Tensor], heads: int, queries: int, keys: int, **options: object
) -> Callable[[], object]:
    device = mplearn.device()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    query, key, value, grad = (  # laid out as a model's are
        torch.randn(1, tokens, heads, HEAD_DIM, device=device, dtype=dtype).transpose(1, 2)
        for tokens in (queries, keys, keys, queries)
    )
    inputs = [x.requires_grad_() for x in (query, key, value)]
    return lambda: torch.autograd.grad(attend(*inputs, **options), inputs, grad)


def contenders() -> dict[str, Callable[[], object]]:
    plain, first = F.scaled_dot_product_attention, dist.get_rank() == 0
    own_block = step(plain, HEADS, SHARD, SHARD, is_causal=True)
    other_block = step(plain, HEADS, *((SHARD // 2, SHARD) if first else (SHARD, SHARD // 2)))

    def sharded(attend: Callable[..., Tensor], **options: object) -> Callable[[], object]:
        return step(attend, HEADS, SHARD, SHARD, length=TOKENS, causal=True, **options)

    return {
        ALONE: step(plain, HEADS, TOKENS, TOKENS, is_causal=True) if first else lambda: None,
        "Ulysses": sharded(ulysses_attention),
        "Ulysses, no communication": step(plain, HEADS // RANKS, TOKENS, TOKENS, is_causal=True),
        "zigzag ring": sharded(ring_attention, zigzag=True),
        "zigzag ring, no communication": lambda: (own_block(), other_block()),
        "contiguous ring": sharded(ring_attention),
    }


def contest(rounds: int) -> dict[str, float]:
    torch.set_num_threads(1)
    return slowest_ranks_medians(contenders(), rounds, warm_up=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--rounds", type=int, default=15)
    flags = parser.parse_args()
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    describe_machine()
    try:
        run = mplearn.run(contest, RANKS, (flags.rounds,), flags.backend, None, trace=False)
    except mplearn.UsageError as error:
        parser.exit(2, f"{error}\n")

    medians = run.results[0]
    for name, median in medians.items():
        speed = medians[ALONE] / median
        print(f"  {name:44} {1000 * median:10.1f} ms   {speed:.2f} times one rank's speed")
    print(f"  (medians of {flags.rounds})\n")
    for name in ("Ulysses", "zigzag ring"):
        slowdown = medians[name] / medians[f"{name}, no communication"]
        print(f"{name} runs at {1 / slowdown:.2f} of the speed with no communication.")


if __name__ == "__main__":
    main()
