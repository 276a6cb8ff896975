"""Saved and pickled tensors come back on the GPU that they were on."""

import io
import pickle
import zipfile

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullStateDictConfig, StateDictType, fully_shard
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.optim import ZeroRedundancyOptimizer

import mplearn


def mine():
    return f"cuda:{dist.get_rank()}"


def gathered(tensor):
    tensors = [None, None]
    dist.all_gather_object(tensors, tensor)
    return tensors[0]


def broadcast(tensor):
    dist.broadcast_object_list(box := [{"w": tensor}])
    return box[0]["w"]


def opened(path, device):
    with safetensors.safe_open(path, framework="pt", device=device) as file:
        return file.get_tensor("w")


# Where rank 1 finds what rank 0 had on cuda:0, and how it loads it.
LOADS = {
    "no map_location": ("cuda:0", lambda f: torch.load(f / "pt")["w"]),
    "mmap": ("cuda:0", lambda f: torch.load(f / "pt", mmap=True)["w"]),
    "a buffer": ("cuda:0", lambda f: torch.load(io.BytesIO((f / "pt").read_bytes()))["w"]),
    "a real GPU's file": ("cuda:0", lambda f: torch.load(f / "real")["w"]),
    "one GPU for all": ("cuda:0", lambda f: torch.load(f / "pt", "cuda:0")["w"]),
    "a dict without it": ("cuda:0", lambda f: torch.load(f / "pt", {"cuda:1": "cpu"})["w"]),
    "a function that declines": ("cuda:0", lambda f: torch.load(f / "pt", lambda *_: None)["w"]),
    "pickle": ("cuda:0", lambda f: pickle.loads((f / "pickle").read_bytes())),
    "broadcast": ("cuda:0", lambda f: broadcast(torch.ones(2).cuda())),
    "all_gather": ("cuda:0", lambda f: gathered(torch.ones(2).cuda())),
    "safetensors on 0": ("cuda:0", lambda f: opened(f / "safe", 0)),
    "safetensors on cuda": (
        "cuda:0",
        lambda f: safetensors.torch.load_file(f / "safe", "cuda")["w"],
    ),
    "cpu": ("cpu", lambda f: torch.load(f / "pt", "cpu")["w"]),
    "cuda": ("cuda:1", lambda f: torch.load(f / "pt", "cuda")["w"]),
    "a device": ("cuda:1", lambda f: torch.load(f / "real", torch.device(mine()))["w"]),
    "a dict": ("cuda:1", lambda f: torch.load(f / "pt", {"cuda:0": mine()})["w"]),
    "a function to the CPU": ("cpu", lambda f: torch.load(f / "pt", lambda s, _: s)["w"]),
    "a function to a GPU": ("cuda:1", lambda f: torch.load(f / "pt", lambda s, _: s.cuda())["w"]),
    "saved from the CPU": ("cpu", lambda f: torch.load(f / "host")),
    "its own file": ("cuda:1", lambda f: torch.load(f / f"own{dist.get_rank()}")),
    "sent from the CPU": ("cuda:1", lambda f: gathered(torch.ones(2).cuda().cpu()).cuda()),
    "safetensors": ("cuda:1", lambda f: safetensors.torch.load_file(f / "safe", mine())["w"]),
}


def save(folder):
    rank, w = dist.get_rank(), torch.ones(2).cuda()
    torch.save(w, folder / f"own{rank}")
    if rank == 0:
        torch.save({"none": torch.ones(0), "count": torch.ones(1), "w": w, "too": w}, folder / "pt")
        torch.save(w.cpu(), folder / "host")
        safetensors.torch.save_file({"w": w}, folder / "safe")
        (folder / "pickle").write_bytes(pickle.dumps(w))


def load(name, folder):
    tensor = LOADS[name][1](folder)
    return str(tensor.device), tensor.tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    mplearn.run(save, 2, (folder,), gpus=True)
    with zipfile.ZipFile(folder / "pt") as old, zipfile.ZipFile(folder / "real", "w") as new:
        for name in old.namelist():
            if "mplearn" not in name:  # a real GPU puts its name in the pickle
                new.writestr(name, old.read(name).replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0"))
    return folder


@pytest.mark.parametrize("name", LOADS)
def test_a_tensor_on_another_ranks_gpu_is_a_hazard(name, folder):
    run, device = mplearn.run(load, 2, (name, folder), gpus=True), LOADS[name][0]
    assert run.results[1] == (device, [1, 1])
    ranks = (0, 1) if name == "all_gather" else (1,)
    assert [(h.kind, h.ranks) for h in run.hazards] == [("device", ranks)] * (device == "cuda:0")


def test_plain_torch_loads_what_a_simulated_gpu_has_saved(folder):
    assert torch.load(folder / "pt")["w"].tolist() == [1, 1]
    assert pickle.loads((folder / "pickle").read_bytes()).tolist() == [1, 1]


def test_a_rank_with_two_gpus_may_load_onto_both(folder):
    def program():
        torch.ones(1, device="cuda:0" if dist.get_rank() else "cuda:2")
        torch.load(folder / "pt")

    assert mplearn.run(program, 2, gpus=4).hazards == []


@pytest.mark.full
def test_what_torch_has_moved_to_the_cpu_is_saved_from_there(tmp_path):
    def program():
        model = nn.Linear(2, 2).cuda()
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        model(torch.ones(2).cuda()).sum().backward()
        optimizer.step()
        optimizer.consolidate_state_dict()
        whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights = get_model_state_dict(fully_shard(nn.Linear(2, 2).cuda()), options=whole)
        old = FSDP(nn.Linear(2, 2), device_id=torch.cuda.current_device())
        with FSDP.state_dict_type(old, StateDictType.FULL_STATE_DICT, FullStateDictConfig(True)):
            weights |= {"old": old.state_dict()}
        if dist.get_rank() == 0:
            torch.save([optimizer.state_dict(), weights], tmp_path / "pt")
        dist.barrier()
        optimizer.load_state_dict(torch.load(tmp_path / "pt")[0])
        optimizer.step()

    assert mplearn.run(program, 2, gpus=True).hazards == []
