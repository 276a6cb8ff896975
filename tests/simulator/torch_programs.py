"""torch's own parallel tools at work. Each program runs on 4 ranks and returns plain tensors."""

import functools

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import mplearn
from mplearn.parallel import ParallelMLP

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def model():
    torch.manual_seed(0)
    layers = nn.LayerNorm(8), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)
    return nn.Sequential(*layers).double().to(mplearn.device())


def batch(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape or (4, 8), generator=generator).double().to(mplearn.device())


def mesh(*shape, names=None):
    return init_device_mesh(mplearn.device().type, shape or (4,), mesh_dim_names=names)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def train(net, data_rank=0, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(net.parameters(), lr=0.1)
    for step in range(3):
        net(batch(10 * step + data_rank)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [whole(parameter) for parameter in net.parameters()]


@program
def ddp():
    return train(DistributedDataParallel(model(), bucket_cap_mb=1e-4), dist.get_rank())


@program
def ddp_with_unused_parameters_and_accumulation():
    net = model()
    net.register_parameter("unused", nn.Parameter(batch(0)))
    net = DistributedDataParallel(net, find_unused_parameters=True, gradient_as_bucket_view=True)
    with net.no_sync():
        net(batch(dist.get_rank())).sum().backward()
    return train(net, dist.get_rank())


@program
def ddp_with_hooks():
    results = []
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    for hook in ((None, default_hooks.allreduce_hook), (state, powerSGD_hook.powerSGD_hook)):
        net = DistributedDataParallel(model())
        net.register_comm_hook(*hook)
        results += train(net, dist.get_rank(), torch.optim.SGD(net.parameters(), lr=0.1))
    return results


@program
def ddp_with_uneven_inputs():
    net = DistributedDataParallel(model())
    with net.join():
        for step in range(1 + dist.get_rank()):
            net(batch(step)).square().mean().backward()
    return [whole(parameter) for parameter in net.parameters()]


@program
def zero_redundancy_optimizer():
    net = DistributedDataParallel(model())
    return train(net, dist.get_rank(), ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam))


@program
def fsdp2():
    net, ranks = model(), mesh()
    for part in (net[1], net[3], net):
        fully_shard(part, mesh=ranks)
    net(batch(dist.get_rank())).sum().backward()
    norm = nn.utils.clip_grad_norm_(net.parameters(), 0.5)
    return [whole(norm), *train(net, dist.get_rank())]


@program
def hybrid_sharding():
    net = fully_shard(model(), mesh=mesh(2, 2, names=("replicate", "shard")))
    return train(net, dist.get_rank())


def plan():
    return {"1": tp.ColwiseParallel(), "3": tp.RowwiseParallel()}


@program
def dtensor_tensor_parallel():
    net = tp.parallelize_module(model(), mesh(), plan())
    return train(net, optimizer=torch.optim.SGD(net.parameters(), lr=0.1, foreach=False))


@program
def dtensor_sequence_parallel():
    steps = {
        "0": tp.SequenceParallel(),
        "1": tp.ColwiseParallel(input_layouts=Shard(1)),
        "3": tp.RowwiseParallel(output_layouts=Shard(1)),
    }
    net = tp.parallelize_module(model(), mesh(), steps)
    net(batch(0, 2, 8, 8).chunk(4, 1)[dist.get_rank()].contiguous()).square().sum().backward()
    return [whole(parameter.grad) for parameter in net.parameters()]


@program
def fsdp2_with_tensor_parallel():
    grid = mesh(2, 2, names=("dp", "tp"))
    net = fully_shard(tp.parallelize_module(model(), grid["tp"], plan()), mesh=grid["dp"])
    return train(net, grid["dp"].get_local_rank())


@program
def loss_parallel():
    logits = distribute_tensor(batch(0, 3, 10), mesh(), [Shard(1)]).requires_grad_()
    with tp.loss_parallel():
        loss = F.cross_entropy(logits, torch.tensor([0, 9, 4], device=mplearn.device()))
        loss.backward()
    return [whole(loss), whole(logits.grad)]


@program
def uneven_redistribution():
    x = distribute_tensor(batch(0, 7, 5), mesh(2, 2), [Shard(0), Shard(1)])
    moved = x.redistribute(placements=[Replicate(), Shard(0)])
    return [x.to_local().clone(), moved.to_local().clone(), whole(x @ x.T), whole(x.sum())]


@program
def functional_collectives():
    x, world = batch(dist.get_rank()), dist.group.WORLD
    gather = getattr(functional, "all_gather_single", None) or functional.all_gather_tensor
    scatter = getattr(functional, "reduce_scatter_single", None) or functional.reduce_scatter_tensor
    results = [
        functional.all_reduce(x, "sum", world),
        *functional.all_reduce_coalesced([x, 2 * x], "max", world),
        gather(x, 1, world),
        scatter(x, "sum", 0, world),
        functional.all_to_all_single(x, None, None, world),
        functional.broadcast(x, 2, world),
    ]
    return [result + 0 for result in results]


@program
def activation_checkpointing():
    results = []
    for reentrant in (False, True):
        mlp, x = ParallelMLP.from_sequential(model()[1:]), batch(0).requires_grad_()
        torch.manual_seed(1)  # the model was drawn on the CPU, which did not move a GPU's generator
        checkpoint(
            lambda x, mlp=mlp: mlp(F.dropout(mlp(x))), x, use_reentrant=reentrant
        ).sum().backward()
        results += [x.grad, *(parameter.grad for parameter in mlp.parameters())]
    return results


def pipeline(kind, stage_numbers):
    rank, numbers = dist.get_rank(), stage_numbers(dist.get_rank())
    count = 4 * len(numbers)
    torch.manual_seed(0)
    layers = [nn.Linear(8, 8).double().to(mplearn.device()) for _ in range(count)]
    stages = [pipelining.PipelineStage(layers[n], n, count, mplearn.device()) for n in numbers]
    schedule = kind(stages if len(stages) > 1 else stages[0], 8, loss_fn=F.mse_loss)
    for _ in range(2):
        inputs = [batch(0, 16, 8)] if rank == 0 else []
        schedule.step(*inputs, target=batch(1, 16, 8) if count - 1 in numbers else None)
    return [layers[number].weight.grad for number in numbers]


for name, stage_numbers in {
    "ScheduleGPipe": lambda rank: [rank],
    "Schedule1F1B": lambda rank: [rank],
    "ScheduleLoopedBFS": lambda rank: [rank, rank + 4],
    "ScheduleInterleaved1F1B": lambda rank: [rank, rank + 4],
    "ScheduleInterleavedZeroBubble": lambda rank: [rank, rank + 4],
    "ScheduleZBVZeroBubble": lambda rank: [rank, 7 - rank],
}.items():
    PROGRAMS[name] = functools.partial(pipeline, getattr(pipelining, name), stage_numbers)


def save_and_load_under_another_layout(folder, asynchronous):
    saved = fully_shard(model(), mesh=mesh())
    expected = train(saved, dist.get_rank())
    if asynchronous:
        dcp.async_save(saved.state_dict(), checkpoint_id=folder).result()
    else:
        dcp.save(saved.state_dict(), checkpoint_id=folder)
    loaded = tp.parallelize_module(model(), mesh(), plan())
    dcp.load(loaded.state_dict(), checkpoint_id=folder)
    return [whole(parameter) for parameter in loaded.parameters()], expected
