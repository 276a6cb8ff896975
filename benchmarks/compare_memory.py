"""The peak memory of `mplearn.compare`, as a multiple of the model's size in float32.

python benchmarks/compare_memory.py [METHOD:RANKS ...]

Each case runs in a new process. It first compares a tiny model, so that all imports are done, and
then builds the large one. The figure is the peak RSS minus the RSS at that moment. Linux only.
"""

import re
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from timing import describe_machine
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import mplearn
from mplearn.parallel import ParallelMLP


def model(width: int, blocks: int) -> nn.Module:
    def block() -> nn.Module:
        return nn.Sequential(nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width))

    return nn.Sequential(*(block() for _ in range(blocks)))


def tensor_parallel(full: nn.Module) -> nn.Module:
    return nn.Sequential(*map(ParallelMLP.from_sequential, full))


def fsdp(full: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in (*(part for part in full.modules() if isinstance(part, nn.Linear)), full):
        fully_shard(layer, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    return full


def spoilt(module: nn.Module) -> None:
    for parameter in module.parameters():
        parameter.grad.square_()  # which no diagnosis explains, so that all of them are tried


def adam(module: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(module.parameters())


METHODS = {  # how to shard, the number of blocks, and more arguments
    "tp": (tensor_parallel, 4, {}),
    "tp-failing": (tensor_parallel, 4, {"after_backward": spoilt}),
    "tp-two-matrices": (tensor_parallel, 1, {}),
    "tp-two-matrices-failing": (tensor_parallel, 1, {"after_backward": spoilt}),
    "fsdp": (fsdp, 4, {}),
    "fsdp-failing": (fsdp, 4, {"after_backward": spoilt}),
    "fsdp-bf16": (lambda full: fsdp(full, torch.bfloat16), 4, {}),
    "copies": (lambda full: full, 4, {}),
    "ddp": (nn.parallel.DistributedDataParallel, 4, {}),
    "tp-adam": (tensor_parallel, 4, {"optimizer": adam}),
}


def status(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(method: str, ranks: int) -> None:
    shard, blocks, options = METHODS[method]
    mplearn.compare(model(8, 1), shard, torch.randn(4, 8), [2], **options)
    width = 2048 if blocks == 1 else 1024
    reference, x = model(width, blocks), torch.randn(4, width)
    size = sum(parameter.nbytes for parameter in reference.parameters())
    baseline, start = status("VmRSS"), time.perf_counter()
    report = mplearn.compare(reference, shard, x, [ranks], timeout=None, **options)
    assert report.passed != method.endswith("failing"), report
    print(
        f"  {method:24} {ranks} ranks  {size / 4e6:.0f}M parameters  "
        f"{(status('VmHWM') - baseline) / size:5.1f} times  {time.perf_counter() - start:5.1f} s"
    )


def main() -> None:
    cases = sys.argv[1:] or [f"{method}:{ranks}" for method in METHODS for ranks in (2, 4)]
    if len(cases) == 1:
        method, ranks = cases[0].split(":")
        measure(method, int(ranks))
        return
    describe_machine()
    for case in cases:
        subprocess.run([sys.executable, __file__, case], check=True)


if __name__ == "__main__":
    main()
