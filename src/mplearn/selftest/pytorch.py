"""torch's own parallel tools, as the lessons use them, against one device."""

import copy
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from mplearn.launch.scripts import device
from mplearn.selftest.ranks import Expectation


def ddp() -> Iterator[Expectation]:
    reference, model, x, y = _problem()
    wrapped = DistributedDataParallel(model)
    x, y = (each.chunk(dist.get_world_size())[dist.get_rank()] for each in (x, y))
    F.mse_loss(wrapped(x), y).backward()
    yield from _gradients(model, reference)


def on_a_mesh(dp: int, tp: int) -> Iterator[Expectation]:
    """FSDP2 over `dp` ranks, and DTensor's tensor parallelism over `tp`."""
    reference, model, x, y = _problem()
    mesh = init_device_mesh(device().type, (dp, tp), mesh_dim_names=("dp", "tp"))
    if tp > 1:
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if dp > 1:
        for part in (model[0], model):
            fully_shard(part, mesh=mesh["dp"])
    x, y = (each.chunk(dp)[mesh["dp"].get_local_rank()] for each in (x, y))
    F.mse_loss(model(x), y).backward()
    yield from _gradients(model, reference)


def pipelining() -> Iterator[Expectation]:
    reference, model, x, y = _problem()
    rank = dist.get_rank()
    part = slice(0, 2) if rank == 0 else slice(2, None)
    schedule = Schedule1F1B(PipelineStage(model[part], rank, 2, device()), 4, loss_fn=F.mse_loss)
    schedule.step(x) if rank == 0 else schedule.step(target=y)
    yield from _gradients(model[part], reference[part])


def _problem() -> tuple[nn.Sequential, nn.Sequential, Tensor, Tensor]:
    """A reference on the CPU with its gradients, then a copy and the batch on this rank's device."""
    reference = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).double()
    model = copy.deepcopy(reference).to(device())
    x, y = torch.randn(2, 8, 8, dtype=torch.float64)
    F.mse_loss(reference(x), y).backward()
    return reference, model, x.to(device()), y.to(device())


def _gradients(model: nn.Module, reference: nn.Module) -> Iterator[Expectation]:
    for (name, parameter), expected in zip(model.named_parameters(), reference.parameters()):
        grad = parameter.grad
        whole = grad.full_tensor() if isinstance(grad, DTensor) else grad
        yield Expectation(f"the gradient of {name}", whole, expected.grad)
