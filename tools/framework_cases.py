"""The programs in frameworks/ as cases, and the commands that start them."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "tools" / "frameworks"
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


@dataclass(frozen=True)
class Case:
    """Each command is a file in frameworks/ (or `-m MODULE`), followed by its arguments."""

    packages: str
    ranks: int
    program: str
    on_gloo: str = ""  # the reference under torchrun, where it is not the program itself
    on_one_device: str = ""  # the reference, where the program cannot run on gloo
    before: str = ""  # makes the program's input files
    after: str = ""  # prints the results from the program's output files


def _torchtitan(ranks: int, *methods: str) -> Case:
    """FSDP on 2 replicas, and degree 2 for each method."""
    flags = "".join(f" --parallelism.{method}_parallel_degree 2" for method in methods)
    return Case(
        "torchtitan",
        ranks,
        f"-m torchtitan.train --job.config_file titan.toml{flags}",
        on_one_device=" ".join(["reference_titan.py", *methods]),
        before="titan_inputs.py",
        after="titan_results.py",
    )


# No reference imports mplearn. Each reference_*.py says at its top what it computes.
CASES = {
    "ddp": Case("torch", 2, "train_ddp.py"),
    "accelerate": Case("accelerate", 2, "train_accelerate.py"),
    "trainer": Case("transformers accelerate", 2, "train_trainer.py"),
    "tp-plan": Case("transformers", 2, "train_tp_plan.py"),
    "fabric-ddp": Case("lightning", 2, "train_fabric.py ddp"),
    # Fabric's FSDP needs GPUs. Its DDP must give the same numbers.
    "fabric-fsdp": Case("lightning", 2, "train_fabric.py fsdp", on_gloo="train_fabric.py ddp"),
    "megatron-tp-pp": Case(
        "megatron-core", 4, "train_megatron.py", on_one_device="reference_megatron.py 4"
    ),
    "megatron-tp-pp-dp": Case(
        "megatron-core", 8, "train_megatron.py", on_one_device="reference_megatron.py 8"
    ),
    "deepspeed-1": Case("deepspeed", 2, "train_deepspeed.py 1"),
    "deepspeed-2": Case("deepspeed", 2, "train_deepspeed.py 2"),
    "deepspeed-3": Case("deepspeed", 2, "train_deepspeed.py 3"),
    "torchtitan-fsdp": _torchtitan(2),
    "torchtitan-tp": _torchtitan(4, "tensor"),
    "torchtitan-pp": _torchtitan(4, "pipeline"),
    "torchtitan-cp": _torchtitan(4, "context"),
    "torchtitan-4d": _torchtitan(16, "tensor", "pipeline", "context"),
    "hydra": Case("hydra-core", 2, "train_hydra.py optimizer.momentum=0.9"),
    "fsdp1": Case("torch", 2, "train_fsdp1.py"),
    # On the CPU, torch has no attention for DTensors.
    "fsdp2-tp": Case("torch", 4, "train_fsdp2.py tp", on_one_device="reference_fsdp2.py"),
    "fsdp2-cp": Case("torch", 4, "train_fsdp2.py cp", on_one_device="reference_fsdp2.py"),
}


def with_paths(command: str) -> list[str]:
    return [
        str(PROGRAMS / word) if (PROGRAMS / word).is_file() else word for word in command.split()
    ]


def mplearn_run(python: str, ranks: int, command: str, flags: Sequence[str] = ()) -> list[str]:
    return [python, "-m", "mplearn", "run", *flags, "-n", str(ranks), *with_paths(command)]


def torchrun(python: str, ranks: int, command: str) -> list[str]:
    # `--standalone` can hang where the host's name does not resolve.
    flags = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    flags.append(f"--nproc-per-node={ranks}")
    return [python, "-m", "torch.distributed.run", *flags, *with_paths(command)]


def environment(python: str, hide_gpus: bool = False) -> dict[str, str]:
    """Offline, with this checkout's mplearn, and as if `python`'s environment were activated."""
    path = os.pathsep.join([os.path.dirname(python), os.environ.get("PATH", os.defpath)])
    variables = os.environ | VARIABLES | {"PATH": path, "PYTHONPATH": str(ROOT / "src")}
    return variables | {"CUDA_VISIBLE_DEVICES": ""} if hide_gpus else variables
