"""Checkpoints that any layout can load.

Each rank of one replica writes its own shards, under the names that they have on one device. To load,
a rank joins the shards of one tensor at a time, and cuts it again for the new TP degree.

    latest.json                      the step, and its files in TP order. It is written last
    step_8/pp0_tp0.safetensors ...   keys such as "layers.3.mlp.up_proj.weight/exp_avg"
"""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor

from clip_grads import unique_parameters
from distributed_optimizer import MOMENTS, DistributedOptimizer
from mesh import Mesh
from model import Llama, save_model
from tensor_parallel import shard_weight

FORMAT = 1
Optimizer = torch.optim.AdamW | DistributedOptimizer
Shards = dict[str, Tensor]


def own_weights(model: Llama, mesh: Mesh) -> Shards:
    """This rank's shards, each with the dimension along which it is cut."""
    shards = {}
    for name, parameter in unique_parameters(model, mesh).items():
        shards[f"{name}/weight"] = parameter.detach().cpu()
        shards[f"{name}/dim"] = torch.tensor(getattr(parameter, "partition_dim", 0))
    return shards


def join(everyones: list[Shards], name: str, key: str) -> Tensor:
    owners = [shards for shards in everyones if f"{name}/dim" in shards]
    return torch.cat([shards[f"{name}/{key}"] for shards in owners], int(owners[0][f"{name}/dim"]))


def save_checkpoint(
    folder: Path, step: int, model: Llama, optimizer: Optimizer, mesh: Mesh
) -> None:
    def file(pp: int, tp: int) -> str:
        return f"step_{step}/pp{pp}_tp{tp}.safetensors"

    states = optimizer.state_dict()["state"]  # under ZeRO a collective, so every rank calls it
    if mesh.replicas.rank() == 0:
        shards = own_weights(model, mesh)
        for index, (name, _) in enumerate(model.named_parameters()):
            if f"{name}/weight" in shards:
                shards |= {f"{name}/{key}": states[index][key].cpu() for key in MOMENTS}
        (folder / f"step_{step}").mkdir(parents=True, exist_ok=True)
        save_file(shards, folder / file(mesh.pp.rank(), mesh.tp.rank()))
    dist.barrier()  # after a crash before this line, the previous step's checkpoint is the latest
    if dist.get_rank() == 0:
        files = [file(pp, tp) for pp in range(mesh.pp.size()) for tp in range(mesh.tp.size())]
        latest = {"format": FORMAT, "step": step, "files": files}
        (folder / "latest.tmp").write_text(json.dumps(latest))
        (folder / "latest.tmp").replace(folder / "latest.json")


def load_checkpoint(folder: Path, model: Llama, optimizer: Optimizer, mesh: Mesh) -> int:
    """Returns the step after which it was saved."""
    latest = json.loads((folder / "latest.json").read_text())
    if latest["format"] != FORMAT:
        raise SystemExit(f"{folder} has format {latest['format']}, and this code reads {FORMAT}.")
    everyones = [load_file(folder / name) for name in latest["files"]]  # read only on demand

    states = {}
    for index, (name, parameter) in enumerate(model.named_parameters()):
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            name = "embed_tokens.weight"
        state = {key: join(everyones, name, key) for key in ("weight", *MOMENTS)}
        if hasattr(parameter, "partition_dim"):
            dim = parameter.partition_dim
            state = {key: shard_weight(x, dim, mesh.tp).detach() for key, x in state.items()}
        parameter.detach().copy_(state.pop("weight"))
        states[index] = state | {"step": torch.tensor(float(latest["step"]))}  # for bias correction
    optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
    return latest["step"]


def export_weights(folder: Path, model: Llama, mesh: Mesh) -> None:
    """Rank 0 gathers the whole model in its CPU's memory, and writes it for transformers."""
    everyones = [{}] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(own_weights(model, mesh) if mesh.replicas.rank() == 0 else {}, everyones)
    if everyones:
        names = sorted({key.partition("/")[0] for shards in everyones for key in shards})
        save_model(folder, model.config, {name: join(everyones, name, "weight") for name in names})
