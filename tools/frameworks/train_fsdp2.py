"""FSDP2 on 2 replicas, with what the argument names on the other ranks.

tp: tensor parallelism, with attention on DTensors. cp: `context_parallel`.
"""

import contextlib
import sys

import tiny
import torch
import torch.distributed as dist
import torch.nn.functional as F
from attention_model import transformer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

REPLICAS = 2

method = sys.argv[1]
device = tiny.start_process_group()
shape = (REPLICAS, dist.get_world_size() // REPLICAS)
mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", method))
fsdp_mesh = mesh["dp"] if method == "tp" else init_device_mesh(device.type, (mesh.size(),))

model = transformer().to(device)
for block in model[1:-1]:
    if method == "tp":
        plan = {name: ColwiseParallel(use_local_output=False) for name in ("q", "k", "v")}
        plan |= {"out": RowwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(block, mesh["tp"], plan)
    fully_shard(block, mesh=fsdp_mesh)
fully_shard(model, mesh=fsdp_mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=tiny.LR, foreach=False)

for step, batch in enumerate(tiny.token_data(REPLICAS, tiny.LENGTH + 1).chunk(tiny.STEPS)):
    tokens = batch.chunk(REPLICAS)[mesh.get_local_rank("dp")].to(device)
    inputs, labels = tokens[:, :-1].clone(), tokens[:, 1:].clone()
    with (
        context_parallel(mesh["cp"], buffers=[inputs, labels], buffer_seq_dims=[1, 1])
        if method == "cp"
        else contextlib.nullcontext()
    ):
        loss = F.cross_entropy(model(inputs).flatten(0, 1), labels.flatten())
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    total = loss.detach().clone()
    dist.all_reduce(total)
    tiny.report(f"mean loss {step}", total / dist.get_world_size())

tiny.report("device", loss.device)
tiny.report("checksum", tiny.checksum(weight.full_tensor() for weight in model.parameters()))
dist.destroy_process_group()
