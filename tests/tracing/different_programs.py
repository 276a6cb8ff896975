"""Programs in which different calls meet. With `wrong=False`, each is its own sound twin."""

import contextlib
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint


class Experts(nn.Module):
    def __init__(self, widths=(4, 4)):
        torch.manual_seed(0)
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, width) for width in widths)

    def forward(self, *chosen):
        return sum(self.experts[each](torch.ones(2, 4)).square().sum() for each in chosen)


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        dist.all_to_all_single(out, x.contiguous())
        return out

    @staticmethod
    def backward(ctx, grad):
        return Exchange.apply(grad)


def leaf(*shape):
    return torch.ones(shape or (2, 4), requires_grad=True)


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def sharded(model):
    for module in (*model.experts, model):
        fully_shard(module, mesh=mesh())
    return model


def with_batch_norm():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


# These stop with an error.


def a_layer_is_never_used(rank, wrong):
    model = DDP(Experts(), find_unused_parameters=not wrong)
    for _ in range(2):
        model(0).backward()


def a_layer_is_frozen_too_late(rank, wrong):
    model = DDP(Experts(), find_unused_parameters=not wrong)
    model.module.experts[0].bias.requires_grad_(False)
    for _ in range(2):
        model(0, 1).backward()


def one_rank_leaves_a_layer_unused(rank, wrong):
    model = DDP(Experts(), find_unused_parameters=not wrong)
    model(*range(2 - rank)).backward()
    dist.all_reduce(torch.ones(()))


def unused_in_the_last_step(rank, wrong):
    model = DDP(Experts(), find_unused_parameters=not wrong)
    model(*range(2 - rank)).backward()


def uneven_batches(rank, wrong):
    model = DDP(Experts(), bucket_cap_mb=1e-5)
    with model.join(enable=not wrong):
        for _ in range(3 + rank):
            model(1, 0).backward()
    dist.all_reduce(torch.ones(2))


def no_sync_on_one_rank(rank, wrong):
    model = DDP(Experts())
    with model.no_sync() if rank or not wrong else contextlib.nullcontext():
        model(0, 1).backward()
    dist.barrier()


def one_rank_skips_backward(rank, wrong):
    model = DDP(Experts())
    for step in range(4):
        loss = model(0, 1)
        if not (wrong and (rank, step) == (1, 2)):
            loss.backward()


def a_metric_in_a_branch(rank, wrong):
    model = DDP(Experts())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    loss = model(0, 1)
    if rank == 0 or not wrong:
        dist.all_reduce(loss.detach().clone())
    loss.backward()


def own_collective_in_join(rank, wrong):
    model = DDP(with_batch_norm(), find_unused_parameters=True)
    with model.join():
        for _ in range(2 + rank):
            model(torch.randn(2, 4)).sum().backward()
            if wrong:
                dist.all_reduce(torch.ones(()))


def validation_on_one_rank(rank, wrong):
    model = DDP(with_batch_norm())
    if rank == 0:
        (model if wrong else model.module).eval()(torch.randn(2, 4))
    dist.barrier()


def ddp_on_one_rank(rank, wrong):
    if rank == 0 or not wrong:
        DDP(Experts())
    dist.barrier()


def gathers_on_one_rank(gather):
    def program(rank, wrong):
        model = sharded(Experts())
        model(0, 1).backward()
        if rank == 0 or not wrong:
            gather(model)
        dist.barrier()

    return program


def full_tensors(model):
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def save(model):
    with tempfile.TemporaryDirectory() as folder:
        dcp.save(model.state_dict(), checkpoint_id=folder)


def fsdp1(model):
    layers = ModuleWrapPolicy([nn.Linear])
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), auto_wrap_policy=layers)


def fsdp1_state_dict_on_one_rank(rank, wrong):
    model = fsdp1(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    if rank == 0 or not wrong:
        model.state_dict()
    dist.barrier()


def experts_of_two_sizes(rank, wrong):
    sharded(Experts((4, 6)))(rank * wrong)


def redistribute_on_one_rank(rank, wrong):
    x = distribute_tensor(torch.ones(4, 2), mesh(), [Shard(0)])
    if rank == 0 or not wrong:
        x.redistribute(placements=[Replicate()]).to_local().sum()


def one_stage_takes_another_step(rank, wrong):
    stage = PipelineStage(nn.Linear(4, 4), rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, nn.functional.mse_loss)
    for _ in range(1 + rank * wrong):
        schedule.step(target=torch.ones(2, 4)) if rank else schedule.step(torch.ones(2, 4))


def a_cut_graph(rank, wrong):
    tokens = Exchange.apply(leaf())
    done = torch.ones(2, 4) if wrong and rank else tokens * 2
    (leaf() + Exchange.apply(done)).sum().backward()
    dist.all_reduce(torch.ones(3))


def a_result_that_the_loss_does_not_use(rank, wrong):
    x = leaf()
    tokens = Exchange.apply(x)
    (x if wrong and rank else tokens).sum().backward()


def an_early_break(rank, wrong):
    for step in range(3):
        if wrong and (rank, step) == (1, 1):
            break
        dist.all_reduce(torch.ones(4))
    dist.all_reduce(torch.ones(1, dtype=torch.int64))


def two_unrelated_conditions(rank, wrong):
    for step in range(2):
        if rank == 0 or not wrong:
            dist.all_reduce(torch.ones(4))
        if step % 2 == 0:
            dist.all_reduce(torch.ones(1))


def a_missing_gradient_of_another_size(rank, wrong):
    model = Experts((4, 6))
    model(rank * wrong).backward()
    for parameter in model.parameters():
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad)


# These finish.


def another_expert(rank, wrong):
    sharded(Experts())(rank * wrong).backward()


def fsdp1_modules_in_another_order(rank, wrong):
    fsdp1(Experts())(*[0, 1][:: -1 if rank and wrong else 1]).backward()


def two_ddp_models_cross(rank, wrong):
    models = [DDP(Experts()) for _ in range(2)]
    losses = [model(0, 1) for model in models]
    for loss in losses[:: -1 if rank and wrong else 1]:
        loss.backward()


def none_gradients_are_skipped(rank, wrong):
    model = Experts()
    model(rank).backward()
    for parameter in model.parameters():
        if parameter.grad is None and not wrong:
            parameter.grad = torch.zeros_like(parameter)
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad.data)


def gradients_in_hook_order(rank, wrong):
    model = Experts()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))
    model(*[0, 1][:: -1 if rank and wrong else 1]).backward()


def gradients_in_tensor_hooks(rank, wrong):
    def summed(grad):
        dist.all_reduce(grad := grad.contiguous().clone())
        return grad

    model = Experts()
    for parameter in model.parameters():
        parameter.register_hook(summed)
    model(*[0, 1][:: -1 if rank and wrong else 1]).backward()


def forward_meets_backward(rank, wrong):
    y = Exchange.apply(leaf())
    if rank and wrong:
        Exchange.apply(leaf())
    else:
        y.sum().backward()


def backward_passes_cross(rank, wrong):
    outputs = [Exchange.apply(leaf()) for _ in range(2)]
    for y in outputs[:: -1 if rank and wrong else 1]:
        y.sum().backward()


def mean(value):
    if dist.get_world_size() == 1:
        return value
    dist.all_reduce(value := torch.tensor(float(value)))
    return value / dist.get_world_size()


def one_rank_is_a_call_ahead(rank, wrong):
    for step in range(1, 4):
        mean(step)
        if step == 1 + rank * wrong:
            mean(100)


def two_scalars_in_opposite_orders(rank, wrong):
    loss, tokens = torch.ones(()), torch.tensor(8.0)
    if rank and wrong:
        dist.all_reduce(tokens)
        dist.all_reduce(loss)
    else:
        dist.all_reduce(loss)
        dist.all_reduce(tokens)


def metrics_in_order(reduce):
    def program(rank, wrong):
        names = ["loss", "top1"][:: -1 if rank and wrong else 1]
        reduce({name: torch.tensor(float(name == "loss")) for name in names})

    return program


def by_items(metrics):
    return {name: mean(value) for name, value in metrics.items()}


def by_values(metrics):
    for value in metrics.values():
        dist.all_reduce(value)


def by_keys(metrics):
    for name in metrics:
        dist.all_reduce(metrics[name])


def stacked(metrics):
    values = torch.stack(list(metrics.values()))
    dist.all_reduce(values)


# These only look wrong.


def tied_embeddings(rank):
    model = Experts()
    model.experts[1].load_state_dict(model.experts[0].state_dict())
    torch.optim.SGD(model.parameters())
    model(rank).backward()
    dist.all_reduce(model.experts[rank].weight.grad)


def names_that_depend_on_the_rank(rank):
    model = nn.ModuleDict({f"expert{rank}": nn.Linear(4, 4)})
    model[f"expert{rank}"](leaf()).sum().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    for value in (state := model.state_dict()).values():
        dist.broadcast(value, 0)
    fully_shard(model[f"expert{rank}"], mesh=mesh())(leaf()).sum().backward()
    return list(state)


def the_root_takes_turns(rank):
    for root in (0, 1, 0, 1):
        if rank == root:
            dist.broadcast(torch.ones(1), root)
        else:
            dist.broadcast(torch.empty(1), root)
        if rank == root:
            dist.all_reduce(torch.ones(1))
        if rank != root:
            dist.all_reduce(-torch.ones(1))


def a_rank_without_data_goes_on(rank):
    for step in range(4):
        if step % 2 == rank:
            dist.all_reduce(torch.tensor(float("-inf")), dist.ReduceOp.MAX)
            continue
        dist.all_reduce(torch.ones(()), dist.ReduceOp.MAX)


def a_helper_decides_who_takes_part(rank):
    def share(x, is_active):
        if not is_active:
            return
        dist.all_reduce(x)

    for root in (0, 1):
        share(torch.ones(1), rank == root)
        share(-torch.ones(1), rank != root)


def join_with_a_hook_of_ones_own(rank):
    def start(buffer):
        return dist.all_reduce(buffer, async_op=True).get_future()

    def hook(state, bucket):
        return start(bucket.buffer()).then(lambda future: future.value()[0])

    model = DDP(with_batch_norm())
    model.register_comm_hook(None, hook)
    with model.join():
        for _ in range(1 + 2 * rank):
            model(torch.randn(2, 4)).sum().backward()


def a_parameter_whose_memory_is_freed(rank):
    model = Experts()
    model(0, 1).backward()
    for parameter in model.parameters():
        parameter.untyped_storage().resize_(0)
        dist.all_reduce(parameter.grad)


def a_join_written_by_hand(rank):
    def train():
        for _ in range(1 + 2 * rank):
            dist.all_reduce(torch.tensor([1.0, 0.0]))

    def drain():
        while True:
            dist.all_reduce(counts := torch.tensor([0.0, 1.0]))
            if counts[0] == 0:
                break

    train()
    drain()


def zeros_stand_in_for_ddp(rank):
    model = DDP(Experts())
    model(0, 1).backward() if rank else dist.all_reduce(torch.zeros(40))


def a_group_for_each_neighbour(rank):
    pairs = [dist.new_group([0, 1]), dist.new_group([1, 2])]
    groups = {"left": [None, *pairs][rank], "right": [*pairs, None][rank]}
    for side in groups:
        if groups[side]:
            dist.all_reduce(torch.ones(1), group=groups[side])


def recomputation(rank):
    for reentrant in (False, True):
        layer = lambda x: Exchange.apply(x.sin()).sin()  # noqa: E731
        checkpoint(layer, layer(leaf()), use_reentrant=reentrant).sum().backward()


def rank_0_works_first(rank):
    if rank != 0:
        dist.barrier()
    dist.barrier()
    if rank == 0:
        dist.barrier()


def backward_on_two_lines(rank):
    model = DDP(with_batch_norm())
    for step in range(4):
        if step % 2 == rank:
            model(torch.randn(2, 4)).sum().backward()
        model(torch.randn(2, 4)).mean().backward()


def sorted_metrics(rank):
    metrics = dict.fromkeys(["loss", "top1"][:: 1 - 2 * rank], 1.0)
    for name in sorted(metrics):
        mean(metrics[name])


def tasks_in_another_order(rank):
    model, tasks = Experts(), dict.fromkeys(["a", "b"][:: 1 - 2 * rank])
    for _ in tasks:
        model(0, 1).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
