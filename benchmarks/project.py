"""The project's solution on 2 ranks: its step beside `mplearn train`'s, and beside its milestone 7.

    python benchmarks/project.py [--backend gloo|nccl] [--checks]

All three train the same Llama in float32, with clipping and AdamW. With --checks, it times
`mplearn check` on each milestone instead, as a whole command.
"""

from __future__ import annotations

import argparse
import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from ranks import slowest_ranks_medians
from timing import describe_machine, interleaved_medians

import mplearn
from mplearn.models import TransformerConfig
from mplearn.training import Layout, Trainer

SOLUTION = Path(__file__).resolve().parents[1] / "solutions" / "project"
VOCAB, HIDDEN, MLP, HEADS, KV_HEADS, LAYERS, BATCH, SEQ = 1024, 256, 704, 8, 4, 4, 8, 128
LAYOUTS = {
    "DP": {},
    "ZeRO-1": {"zero": 1},
    "TP": {"tp": 2},
    "TP with SP": {"tp": 2, "sequence_parallel": True},
    "PP, 4 microbatches": {"pp": 2, "microbatches": 4},
    "CP": {"cp": 2},
}
NATIVE = ("DP", "TP", "PP, 4 microbatches")  # its DP is FSDP2
DEFAULTS = {"tp": 1, "pp": 1, "cp": 1, "zero": 0, "microbatches": 1, "sequence_parallel": False}


def contest(name: str, folder: Path, rounds: int) -> dict[str, float]:
    sys.path.insert(0, str(SOLUTION))
    import train
    import train_native

    device, degrees = mplearn.device(), DEFAULTS | LAYOUTS[name]
    args = argparse.Namespace(model=folder, batch=BATCH, seq=SEQ, clip=1.0, **degrees)
    generator = torch.Generator().manual_seed(0)
    batch = list(torch.randint(VOCAB, (2, BATCH, SEQ), generator=generator).to(device))

    mesh = train.build_mesh(tp=args.tp, cp=args.cp, pp=args.pp)
    model = train.build_model(args, mesh, device)
    if args.zero:
        optimizer = train.DistributedOptimizer(model.parameters(), mesh.replicas, lr=1e-4)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    steps: dict[str, Callable[[], object]] = {
        "solution": functools.partial(train.train_step, model, optimizer, batch, args, mesh)
    }

    sizes = {"hidden": HIDDEN, "mlp_hidden": MLP, "heads": HEADS, "key_heads": KV_HEADS}
    config = TransformerConfig(family="llama", vocab=VOCAB, positions=SEQ, layers=LAYERS, **sizes)
    microbatches = degrees.pop("microbatches")
    layout = Layout(dp=mesh.dp.size(), **degrees)
    trainer = Trainer(config, layout, microbatches=microbatches, device=device)
    steps["library"] = functools.partial(trainer.step, *batch, 1e-4)

    if name in NATIVE:
        device_mesh = train_native.build_mesh(args, device)
        native = train_native.build_model(args, device_mesh, device)
        adamw = torch.optim.AdamW(native.parameters(), lr=1e-4)
        step = train_native.build_train_step(native, adamw, args, device_mesh)
        steps["milestone 7"] = functools.partial(step, *batch)
        torch.testing.assert_close(steps["solution"](), step(*batch), rtol=1e-4, atol=0)
    return slowest_ranks_medians(steps, rounds)


def time_steps(backend: str, rounds: int) -> None:
    sys.path.insert(0, str(SOLUTION))
    from model import Config, Llama, save_model

    with tempfile.TemporaryDirectory() as folder:
        config = Config(VOCAB, HIDDEN, MLP, LAYERS, HEADS, KV_HEADS)
        save_model(Path(folder), config, Llama(config).state_dict())
        for name in LAYOUTS:
            arguments = name, Path(folder), rounds
            seconds = mplearn.run(contest, 2, arguments, backend, None, trace=False).results[0]
            ours = seconds.pop("solution")
            ratios = ", ".join(f"{ours / peer:.2f} of {who}'s" for who, peer in seconds.items())
            print(f"{name:20} {1000 * ours:6.0f} ms: {ratios}", flush=True)


def time_checks(rounds: int) -> None:
    def command(*arguments: object) -> Callable[[], object]:
        words = [sys.executable, *map(str, arguments)]
        return functools.partial(subprocess.run, words, check=True, capture_output=True)

    contenders = {"python one_device.py": command(SOLUTION / "one_device.py")}
    for number in range(1, 8):
        contenders[f"milestone {number}"] = command(
            "-m", "mplearn", "check", SOLUTION, "--milestone", number
        )
    peer, *checks = interleaved_medians(contenders, rounds).values()
    print(f"check over one device's run: {min(checks) / peer:.1f} to {max(checks) / peer:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--checks", action="store_true")
    parser.add_argument("--rounds", type=int, help="default: 25, or 3 with --checks")
    flags = parser.parse_args()
    describe_machine()
    if flags.checks:
        time_checks(flags.rounds or 3)
    else:
        time_steps(flags.backend, flags.rounds or 25)


if __name__ == "__main__":
    main()
