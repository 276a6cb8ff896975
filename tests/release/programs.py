"""Programs written against the release. What they gave there is stored, to be compared with later.

With a release's source on the path, this stores it:

    python -m tests.release.programs tests/release/VERSION
"""

import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import mplearn
from mplearn.models import GPTConfig
from mplearn.parallel.data import DataParallel, ShardedOptimizer
from mplearn.training import Layout, train

# They run in the learner's folder.
JSON_COMMANDS = [
    "check solutions/00_welcome.ipynb exercises/04_column_and_row.ipynb",
    "progress",
    "schedule zb-v --stages 2 --microbatches 4",
    "estimate --model llama3-8b --tp 2 --pp 2 --dp 2 --batch 16",
    "plan --model llama3-8b --gpus 8 --top 2",
    "train --layers 1 --hidden 8 --heads 2 --seq 8 --steps 2 --sample 2 --backend sim",
    "profile mlp --ranks 2 --hidden 8 --heads 2 --seq 8 --backend sim",
]
OPTIMIZERS = [(zero, dtype) for zero in range(4) for dtype in ("float64", "bfloat16")]
TEXT = "Nobody waits for the weight's gradient but the optimizer. " * 20
CONFIG = GPTConfig(vocab=256, positions=8, hidden=8, heads=4, key_heads=2, layers=2, tied=False)


def keys_in(output):
    """Every key in some lines of JSON, as a path such as "exercises/status"."""

    def walk(value, path):
        if isinstance(value, dict):
            for key, item in value.items():
                yield f"{path}{key}"
                yield from walk(item, f"{path}{key}/")
        elif isinstance(value, list):
            for item in value:
                yield from walk(item, path)

    values = json.loads("[" + output.replace("\n{", ",{") + "]")
    return sorted(set(walk(values, "")))


def train_on(states, zero, dtype, steps):
    """On a rank: load its state, if there is one, take some steps, and give the state after them."""
    torch.manual_seed(0)
    layers = nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 5), nn.LayerNorm(5), nn.Linear(5, 2)
    module = nn.Sequential(*layers).to(getattr(torch, dtype))
    model = DataParallel(module, zero=zero, bucket_bytes=64)
    undecayed = {"params": [p for p in module.parameters() if p.dim() == 1], "weight_decay": 0.0}
    optimizer = ShardedOptimizer(model, torch.optim.AdamW, [undecayed], lr=0.1)
    if states:
        optimizer.load_state_dict(states[dist.get_rank()])
    for _ in range(steps):
        x = torch.linspace(-1, 1 + dist.get_rank(), 12).view(4, 3).to(getattr(torch, dtype))
        with model.synchronized():
            model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer.state_dict()


def optimizer_states(zero, dtype, states=None, steps=2):
    return mplearn.run(lambda: train_on(states, zero, dtype, steps), 3).results


def store(target):
    with tempfile.TemporaryDirectory() as scratch:
        zipfile.ZipFile(target / "course.zip").extractall(scratch)
        keys = {}
        for command in JSON_COMMANDS:
            words = [sys.executable, "-m", "mplearn", *command.split(), "--json"]
            keys[command] = keys_in(subprocess.check_output(words, cwd=scratch, text=True))
        (target / "json_keys.json").write_text(json.dumps(keys, indent=1) + "\n")

    states = {case: optimizer_states(*case) for case in OPTIMIZERS}
    states = {case: (first, optimizer_states(*case, first)) for case, first in states.items()}
    torch.save(states, target / "optimizers.pt")

    with tempfile.TemporaryDirectory() as scratch:
        (data := Path(scratch, "text.txt")).write_text(TEXT)
        options = {"data": data, "batch": 4, "dtype": "float64"}
        unbroken = train(CONFIG, steps=5, **options).losses
        Path(scratch, "losses.json").write_text(json.dumps(unbroken))
        layout = Layout(dp=2, tp=2, pp=2, zero=3)
        train(CONFIG, layout, steps=3, checkpoint_dir=Path(scratch, "run"), **options)
        shutil.make_archive(str(target / "checkpoint"), "zip", scratch)


if __name__ == "__main__":
    store(Path(sys.argv[1]).resolve())
