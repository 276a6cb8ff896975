"""One file of whole tensors, which rank 0 gathers and writes."""

from collections import defaultdict

import torch
import torch.distributed as dist

from model import save_model

from .layout import shard, unshard

MOMENTS = "exp_avg", "exp_avg_sq"


def gather(stage, tensors):
    """On rank 0, the whole tensors under the names of the one-device model."""
    mine = {name: x.detach().cpu() for name, x in tensors.items()}
    everyone = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object((stage.topo.tp.rank, mine), everyone)
    shards, whole = defaultdict(dict), {}
    for tp_rank, theirs in everyone or []:
        for name, x in theirs.items():
            shards[name][tp_rank] = x
    for name, by_rank in shards.items():
        whole |= unshard(name, [by_rank[rank] for rank in sorted(by_rank)], stage.shapes)
    return whole


def save(folder, step, stage, optimizer) -> None:
    state = {"step": step, "weights": gather(stage, stage.w)}
    for key in MOMENTS:
        moments = {name: optimizer.adam.state[p][key] for name, p in optimizer.mine.items()}
        state[key] = gather(stage, moments)
    if dist.get_rank() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(state, folder / "state.tmp")
        (folder / "state.tmp").replace(folder / "state.pt")


def load(folder, stage, optimizer) -> int:
    state, tp = torch.load(folder / "state.pt", mmap=True), stage.topo.tp
    stage.w.load_state_dict({name: shard(name, state["weights"], tp) for name in stage.w})
    adam = optimizer.adam.state_dict()
    for i, name in enumerate(optimizer.mine):
        adam["state"][i] = {key: shard(name, state[key], tp) for key in MOMENTS}
        adam["state"][i]["step"] = torch.tensor(float(state["step"]))
    optimizer.adam.load_state_dict(adam)
    return state["step"]


def export(folder, stage) -> None:
    weights = gather(stage, stage.w)
    if dist.get_rank() == 0:
        save_model(folder, stage.config, weights)
