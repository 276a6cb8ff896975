"""Print the results of a torchtitan run. Its own log has too few digits, so this reads its files."""

from pathlib import Path

import tiny
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

METRICS = {
    "mean loss": "loss_metrics/global_avg_loss",
    "gradient norm": "grad_norm",
}

(log,) = Path("outputs/tb").rglob("events.*")
events = EventAccumulator(str(log)).Reload()
for name, tag in METRICS.items():
    for step, event in enumerate(events.Scalars(tag)):
        tiny.report(f"{name} {step}", event.value, rank=0)

dcp_to_torch_save(f"outputs/checkpoint/step-{tiny.STEPS}", "final.pt")
weights = torch.load("final.pt")
tiny.report("checksum", tiny.checksum(weights[name] for name in sorted(weights)), rank=0)
