"""The device and the process groups. DP is the innermost axis, and TP the outermost."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


def start() -> torch.device:
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


class Axis:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        self.ranks = dist.get_process_group_ranks(group)

    def all_reduce(self, x, op=dist.ReduceOp.SUM):
        if self.size > 1:
            dist.all_reduce(x, op, self.group)
        return x

    def all_gather(self, x):
        out = x.new_empty(len(x) * self.size, *x.shape[1:])
        dist.all_gather(list(out.chunk(self.size)), x.contiguous(), self.group)
        return out

    def reduce_scatter(self, x):
        out = x.new_empty(len(x) // self.size, *x.shape[1:])
        dist.reduce_scatter(out, list(x.contiguous().chunk(self.size)), group=self.group)
        return out


class Topology:
    def __init__(self, args) -> None:
        self.device = start()
        shape = args.tp, args.pp, args.cp, dist.get_world_size() // (args.tp * args.pp * args.cp)
        names = "tp", "pp", "cp", "dp"
        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        self.tp, self.pp, self.cp, self.dp = (Axis(mesh.get_group(name)) for name in names)
        self.sp = args.sequence_parallel and args.tp > 1
        self.first, self.last = self.pp.rank == 0, self.pp.rank == args.pp - 1
        if args.pp > 1:
            pipelines = mesh.mesh.movedim(1, -1).reshape(-1, args.pp)
            # Gradients have their own communicator, so they never queue behind an activation.
            self.upstream, _ = dist.new_subgroups_by_enumeration(pipelines.tolist())
            self.ends, _ = dist.new_subgroups_by_enumeration(pipelines[:, [0, -1]].tolist())
