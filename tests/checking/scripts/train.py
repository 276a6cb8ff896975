"""A small language model under each kind of parallelism. `--fault` puts one mistake in."""

import argparse
import copy
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

parser = argparse.ArgumentParser()
parser.add_argument("method")
parser.add_argument("--fault", default="")
parser.add_argument("--optimizer", default="adamw")
parser.add_argument("--precision", default="float32")
parser.add_argument("--batch", type=int, default=12)
parser.add_argument("--rank-batch", type=int)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--clip", type=float)
parser.add_argument("--tp", type=int, default=0)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--clones", action="store_true")
parser.add_argument("--tied", action="store_true")
parser.add_argument("--relu", action="store_true")
options = parser.parse_args()
fault, method = options.fault, options.method
VOCABULARY, WIDTH, HIDDEN, LAYERS = 19, 10, 24, 3

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
tp = min(options.tp or world, world) if "tp" in method else 1
dp = 1 if "pipeline" in method else world // tp
mesh = init_device_mesh("cuda", (world // tp, tp), mesh_dim_names=("dp", "tp"))
dp_rank, tp_rank = rank // tp % dp, rank % tp
dp_group, tp_group = mesh["dp"].get_group(), mesh["tp"].get_group()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(options.dropout)
        self.up, self.down = nn.Linear(WIDTH, 2 * HIDDEN), nn.Linear(HIDDEN, WIDTH)
        nn.init.zeros_(self.up.bias)
        nn.init.zeros_(self.down.bias)
        self.is_sharded = False

    def forward(self, x):
        y = self.norm(x)
        if self.is_sharded and fault != "no_copy_to_group":
            y = AllReduce.apply(y, False, True)
        gate, value = self.up(y).chunk(2, -1)
        y = (F.relu if options.relu else F.silu)(gate) * value
        if not self.is_sharded:
            return x + self.drop(self.down(y))
        y = AllReduce.apply(F.linear(y, self.down.weight), True, fault == "extra_all_reduce")
        return x + self.drop(y + self.down.bias)


class AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_forward, in_backward):
        ctx.in_backward = in_backward
        return summed(x, tp_group) if in_forward else x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return summed(gradient, tp_group) if ctx.in_backward else gradient, None, None


def summed(tensor, group):
    dist.all_reduce(tensor := tensor.clone(), group=group)
    return tensor


torch.manual_seed(options.seed + rank * (fault == "seed_by_rank"))
first = Block()
blocks = [copy.deepcopy(first) if options.clones else Block() for _ in range(LAYERS)]
model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))
model.to(device, torch.bfloat16 if options.precision == "bfloat16" else torch.float32)
if options.tied:
    model[-1].weight = model[0].weight

if method == "tp":
    for block in blocks:
        mine = torch.arange(HIDDEN).tensor_split(tp)[0 if fault == "first_shard" else tp_rank]
        rows = torch.cat([mine, mine + HIDDEN]).to(device)
        block.up.weight = nn.Parameter(block.up.weight[rows].detach())
        block.up.bias = nn.Parameter(block.up.bias[rows].detach())
        block.down.weight = nn.Parameter(block.down.weight[:, mine.to(device)].detach())
        block.is_sharded = True
if method == "dtensor_tp":
    from torch.distributed.tensor import Replicate, parallel

    for block in blocks:
        plan = {
            "up": parallel.ColwiseParallel(output_layouts=Replicate()),
            "down": parallel.RowwiseParallel(input_layouts=Replicate()),
        }
        parallel.parallelize_module(block, mesh["tp"], plan)
early = list(model.parameters())
if method in ("fsdp2", "dtensor_tp"):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(torch.bfloat16 if options.precision == "policy" else None)
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh["dp"], mp_policy=policy)
if method in ("fsdp1", "fsdp1_views"):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(model, device_id=device, use_orig_params=method != "fsdp1")
if method in ("ddp", "torch_zero"):
    model = nn.parallel.DistributedDataParallel(model)
if method == "library_zero":
    from mplearn.parallel.data import DataParallel, ShardedOptimizer

    model = DataParallel(model, zero=2)
if "pipeline" in method:
    layers = torch.arange(len(model)).tensor_split(world)[rank].tolist()
    model = nn.Sequential(*(model[i] for i in layers))  # numbered from 0 on each stage

parameters = early if fault == "early_optimizer" and world > 1 else list(model.parameters())
trained = parameters
if method == "zero":
    flat = torch.cat([p.detach().flatten() for p in reversed(parameters)])
    flat = F.pad(flat, (0, -len(flat) % world))
    trained = [nn.Parameter(flat.chunk(world)[rank].float().clone())]
kind = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[options.optimizer]
rate = 0.01 * {"scaled_rate": world, "sum_and_small_rate": 1 / world}.get(fault, 1)
if method == "torch_zero":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(trained, kind, lr=rate)
elif method == "library_zero":
    optimizer = ShardedOptimizer(model, kind, lr=rate)
else:
    optimizer = kind(trained, lr=rate)


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


if method == "torch_pipeline":
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    schedule = Schedule1F1B(PipelineStage(model, rank, world, device), 4, loss_of)


def pipeline_step(tokens, labels):
    x = tokens
    if rank > 0:
        dist.recv(x := torch.empty(*tokens.shape, WIDTH, device=device), rank - 1)
        x.requires_grad_()
    y = model(x)
    if rank == world - 1:
        loss_of(y, labels).backward()
    else:
        dist.send(y.detach(), rank + 1)
        dist.recv(gradient := torch.empty_like(y), rank + 1)
        if fault != "no_backward":
            y.backward(gradient)
    if rank > 0:
        dist.send(torch.zeros_like(x) if x.grad is None else x.grad, rank - 1)
    if options.tied and world > 1 and fault != "tie_not_summed":
        weight = model[0 if rank == 0 else -1].weight if rank in (0, world - 1) else None
        total = torch.zeros(VOCABULARY, WIDTH, device=device) if weight is None else weight.grad
        dist.all_reduce(total)


def reduce_gradients(step):
    for name, parameter in model.named_parameters():
        if fault == "no_all_reduce" or (fault == "norm_left_out" and name == "2.norm.weight"):
            continue
        if fault == "late" and step == 2:
            continue
        dist.all_reduce(parameter.grad, group=dp_group)
        parameter.grad /= 1 if fault in ("sum", "sum_and_small_rate") else dp


def zero_step():
    gradients = torch.cat([p.grad.flatten() for p in reversed(parameters)])
    gradients = summed(F.pad(gradients, (0, len(flat) - len(gradients))), None) / world
    trained[0].grad = gradients.chunk(world)[(rank + (fault == "other_chunk")) % world].float()
    optimizer.step()
    shard = trained[0].detach().to(flat.dtype)
    if fault == "no_gather":
        flat.chunk(world)[rank].copy_(shard)
    else:
        dist.all_gather(list(flat.chunk(world)), shard)
    start = 0
    for parameter in reversed(parameters):
        parameter.data.copy_(flat[start : (start := start + parameter.numel())].view_as(parameter))


data = torch.Generator().manual_seed(options.seed + 1 + rank * (fault == "data_by_rank"))
size = options.rank_batch * dp if options.rank_batch else options.batch
for step in range(options.steps - (fault == "one_step_less" and world > 1)):
    batch = torch.randint(VOCABULARY, (size, 8), generator=data).to(device)
    mine = {"same_batch": 0, "local_rank": int(os.environ["LOCAL_RANK"])}.get(fault, dp_rank)
    batch = batch[mine * (size // dp) :][: size // dp]
    tokens, labels = batch[:, :-1], batch[:, 1:]
    if fault != "no_zero_grad" or world == 1:
        optimizer.zero_grad()
        model.zero_grad() if method != "library_zero" else None
    with torch.autocast("cuda", torch.bfloat16, enabled=options.precision == "autocast"):
        if method == "torch_pipeline":
            schedule.step(*[tokens] * (rank == 0), target=labels if rank == world - 1 else None)
        elif method == "pipeline":
            pipeline_step(tokens, labels)
        elif method == "library_zero":
            with model.synchronized(tokens=len(tokens)):
                loss_of(model(tokens), labels).backward()
        else:
            loss_of((model.module if fault == "bypass" else model)(tokens), labels).backward()
    if method in ("dp", "tp"):
        reduce_gradients(step)
    if options.clip:
        nn.utils.clip_grad_norm_(parameters, options.clip)
    if method == "zero":
        zero_step()
    elif fault != "no_optimizer":
        optimizer.step()
    if method == "averaging":
        for parameter in parameters:
            dist.all_reduce(parameter.data, dist.ReduceOp.AVG)
dist.destroy_process_group()
