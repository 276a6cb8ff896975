"""Training loops with one mistake each, and sound ones that look like them."""

import contextlib
import copy
import functools
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    TensorDataset,
)

from mplearn.parallel import (
    ParallelMLP,
    all_gather,
    all_to_all,
    copy_to_group,
    gather_from_group,
    reduce_from_group,
    reduce_scatter,
)

H = 6


class Case(NamedTuple):
    program: object
    kind: str | None
    says: str
    ranks: int
    is_slow: bool


CASES = {}


def case(kind=None, says="", *, ranks=2, slow=False, **options):
    def register(program):
        name = "-".join([program.__name__, *(f"{k}={v}" for k, v in options.items())])
        CASES[name] = Case(functools.partial(program, **options), kind, says, ranks, slow)
        return program

    return register


sound = case
drifts = functools.partial(case, "replica_drift")
skips = functools.partial(case, "skipped_step")
stale = functools.partial(case, "stale_optimizer")
same_batch = functools.partial(case, "same_batch")
same_order = functools.partial(case, "same_order")
rank = dist.get_rank


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(H, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, H))


def batches(steps=3, seed=None, shape=(4, H)):
    generator = torch.Generator().manual_seed(100 + (rank() if seed is None else seed))
    return torch.randn(steps, *shape, generator=generator)


def average(tensors, group=None):
    for tensor in tensors:
        dist.all_reduce(tensor, dist.ReduceOp.AVG, group)


def grads(model):
    return [p.grad for p in model.parameters() if p.grad is not None]


def sgd(model, lr=0.1, **options):
    return torch.optim.SGD(model.parameters(), lr=lr, **options)


def train(model, data=None, optimizer=None, before=lambda step: None, after=lambda step: None):
    """`before` runs between backward and the step, and skips the step by returning True."""
    optimizer = optimizer or sgd(model)
    for step, x in enumerate(batches() if data is None else data, 1):
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        if not before(step):
            optimizer.step()
        after(step)


def pairs(*ranks):
    groups = [dist.new_group(some) for some in ranks]
    return next(group for group, some in zip(groups, ranks) if rank() in some)


# Data parallelism


@drifts("`0.weight` differs on ranks 0, 1 after step 1", bypass=True)
@sound(bypass=False)
def ddp(bypass):
    model = DDP(mlp(rank()))
    train(model.module if bypass else model)


@drifts("after step 3", at=3, steps=3)
@drifts("by step 13. It was equal after step 12", at=13, steps=13)
@drifts("by step 16. It was equal after step 12", at=14, steps=17, slow=True)
def ddp_steps_without_a_sync(at, steps):
    model = DDP(nn.Linear(H, H))
    optimizer = sgd(model)
    for step, x in enumerate(batches(steps), 1):
        optimizer.zero_grad()
        with model.no_sync() if step == at else contextlib.nullcontext():
            model(x).sum().backward()
        optimizer.step()


@drifts("train one model on different data", reduced="nothing")
@drifts("`1.weight` differs", reduced="no_norm")
@drifts("gradients differed", reduced="late")
@sound(reduced="all")
def by_hand(reduced):
    model = mlp()
    summed = {"nothing": [], "no_norm": [model[0], model[3]]}.get(reduced, [model])

    def reduce(step):
        average(grad for part in summed for grad in grads(part))

    train(model, **{"after" if reduced == "late" else "before": reduce})


@drifts("`3.weight` differs on ranks 0, 1 before step 1", layers=2)
@sound(layers=4)
def broadcast_by_hand(layers):
    model = mlp(rank())
    for parameter in model[:layers].parameters():
        dist.broadcast(parameter.data, 0)
    train(model, before=lambda step: average(grads(model)))


@drifts("ranks 0, 2", ranks=4)
def reduced_within_a_node():
    model, node = mlp(), pairs([0, 1], [2, 3])
    train(model, before=lambda step: average(grads(model), node))


@drifts("`lr` is 0.05 on rank 0, and 0.1 on rank 1", everywhere=False)
@sound(everywhere=True)
def scheduler(everywhere):
    model = DDP(mlp())
    optimizer = sgd(model)
    halving = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    train(model, None, optimizer, after=lambda _: (everywhere or rank() == 0) and halving.step())


@drifts("were equal, but the updates were not", what="optimizer")
@drifts("outside the optimizer changed it after step 1", what="weights")
def rank_0_alone_loads(what):
    model = DDP(mlp())
    optimizer = sgd(model, momentum=0.9)

    def load(step):
        if (step, rank()) == (1, 0):
            optimizer.state.clear() if what == "optimizer" else model.module.load_state_dict(saved)

    saved = mlp(5).state_dict()
    train(model, None, optimizer, after=load)


@sound(steps=3)
@sound(steps=11)
def rank_0_takes_the_best_weights_at_the_end(steps):
    model = DDP(mlp())
    optimizer = sgd(model)
    train(model, batches(steps), optimizer)
    if rank() == 0:
        model.module[0].load_state_dict(mlp(5)[0].state_dict())


@drifts("`1.weight` differs", ignored=False)
@sound(ignored=True)
def head_that_ddp_does_not_reduce(ignored):
    body, head = mlp(), nn.Linear(H, H)
    model = nn.Sequential(body, head)
    if ignored:
        DDP._set_params_and_buffers_to_ignore_for_model(model, ["1.weight", "1.bias"])
    train(DDP(model) if ignored else nn.Sequential(DDP(body), head))


@drifts("outside that model", sums=False)
@sound(sums=True)
def temperature_beside_ddp(sums):
    model, scale = DDP(mlp()), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.1)
    train(lambda x: model(x) * scale, None, optimizer, lambda _: average([scale.grad] * sums))


@drifts("after step 1", bypass=True)
@sound(bypass=False)
def weights_are_clamped(bypass):
    model = DDP(mlp())
    weight = model.module[0].weight
    train(model.module if bypass else model, after=lambda _: weight.detach().clamp_(-0.3, 0.3))


@sound(period=2, steps=5)
@sound(period=3, steps=3)
@sound(period=13, steps=15)
@sound(period=2, steps=5, in_ddp=True)
def local_sgd(period, steps, in_ddp=False):
    model = DDP(mlp()) if in_ddp else mlp()

    def share(step):
        average(p.data for p in model.parameters() if step % period == 0)

    with model.no_sync() if in_ddp else contextlib.nullcontext():
        train(model, batches(steps), after=share)


@sound(warm_up=2, slow=True)
@sound(warm_up=100, slow=True)
def post_local_sgd(warm_up):
    from torch.distributed.optim import PostLocalSGDOptimizer

    model, alone = DDP(mlp()), pairs([0], [1])
    state = post_localSGD_hook.PostLocalSGDState(None, alone, start_localSGD_iter=2)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    train(model, batches(5), PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(4, warm_up)))


@sound()
def averaging_inside_the_step():
    class Local(torch.optim.SGD):
        taken = 0

        def step(self):
            super().step()
            self.taken += 1
            average(p.data for p in model.parameters() if self.taken % 2 == 0)

    model = mlp()
    train(model, batches(3), Local(model.parameters(), lr=0.1))


@sound()
def diloco():
    model = mlp()
    shared = copy.deepcopy(model)
    outer = sgd(shared, 0.7, momentum=0.9, nesterov=True)

    def outer_step(step):
        if step % 2 == 0:
            for ours, local in zip(shared.parameters(), model.parameters()):
                ours.grad = ours.data - local.data
            average(grads(shared))
            outer.step()
            model.load_state_dict(shared.state_dict())

    train(model, batches(5), after=outer_step)


@sound(rounds=1)
@sound(rounds=2)
def federated(rounds):
    shared = mlp()
    for data in batches(rounds, shape=(2, 4, H)):
        local = copy.deepcopy(shared)
        train(local, data)
        state = {name: value.clone() for name, value in local.state_dict().items()}
        average(state.values())
        shared.load_state_dict(state)


@sound()
def gossip():
    model = mlp()

    def mix(step):
        for parameter in model.parameters():
            mean = parameter.data.clone()
            average([mean])
            parameter.data.lerp_(mean, 0.3)

    train(model, after=mix)


@sound(steps=1)
@sound(steps=3)
def zero_by_hand(steps):
    model = mlp()

    def reduce(step):
        for index, parameter in enumerate(model.parameters()):
            average([parameter.grad])
            parameter.grad = parameter.grad if index % 2 == rank() else None

    def gather(step):
        for index, parameter in enumerate(model.parameters()):
            dist.broadcast(parameter.data, index % 2)

    train(model, batches(steps), before=reduce, after=gather)


@sound()
def flat_shards_of_two_equal_layers():
    layer = mlp()[0:1]
    model = nn.Sequential(
        layer, nn.Linear(8, H, bias=False).requires_grad_(False), copy.deepcopy(layer)
    )
    trained = [p for p in model.parameters() if p.requires_grad]
    flat = nn.utils.parameters_to_vector(trained).detach()
    shard = flat.chunk(2)[rank()].clone()
    optimizer = torch.optim.SGD([shard], lr=0.1)
    for x in batches():
        model.zero_grad()
        model(x).square().sum().backward()
        shard.grad = torch.empty_like(shard)
        dist.reduce_scatter(
            shard.grad, list(torch.cat([g.flatten() for g in grads(model)]).chunk(2))
        )
        optimizer.step()
        dist.all_gather(list(flat.chunk(2)), shard)
        nn.utils.vector_to_parameters(flat.clone(), trained)


@sound(differs="seed")
@sound(differs="lr")
@sound(differs="dropout")
def separate_models(differs):
    model = mlp(rank() if differs == "seed" else 0)
    model.append(nn.Dropout(0.2 * rank() if differs == "dropout" else 0.0))
    train(model, None, sgd(model, 0.1 + rank() * (differs == "lr")))
    dist.all_reduce(torch.ones(5))  # their results


@sound(ranks=3)
def each_rank_sums_in_its_own_order():
    model = mlp()

    def reduce(step):
        for grad in grads(model):
            dist.all_gather(parts := [torch.empty_like(grad) for _ in range(3)], grad)
            grad.copy_(sum(parts[rank() :] + parts[: rank()]))

    train(model, batches(6), torch.optim.Adam(model.parameters()), before=reduce)


# Model parallelism


class Block(nn.Module):
    """Megatron's MLP, with zero biases."""

    def __init__(self, shard_seed, sequence=False, width=8):
        super().__init__()
        torch.manual_seed(shard_seed)
        self.norm, self.sequence = nn.LayerNorm(H), sequence
        self.up, self.down = nn.Linear(H, width), nn.Linear(width, H, bias=False)
        self.gain, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(H))
        nn.init.zeros_(self.up.bias)

    def forward(self, x):
        x = all_gather(self.norm(x), 0) if self.sequence else copy_to_group(self.norm(x))
        x = self.down(self.up(x).tanh() * self.gain)
        return (reduce_scatter(x, 0) if self.sequence else reduce_from_group(x)) + self.bias


@drifts("`norm.weight` differs", forgets="norm")
@drifts("`bias` of Block differs", forgets="bias")
@sound(forgets="nothing")
@sound(forgets="nothing", width=H)
def sequence_parallel(forgets, width=8):
    model = Block(rank(), True, width)
    replicated = {"norm": grads, "bias": lambda norm: [model.bias.grad]}
    train(model, before=lambda _: average(
        grad for name, find in replicated.items() if name != forgets for grad in find(model.norm)
    ))  # fmt: skip


@drifts("times that on rank 0", clips=True)
@sound(clips=False)
def tensor_parallel(clips):
    model = Block(rank())
    limit = 0.01 if clips else 1e9
    train(
        model,
        batches(seed=0),
        before=lambda _: nn.utils.clip_grad_norm_(model.parameters(), limit) < 0,
    )


@drifts("times that on rank 0")
def local_clipping_whose_drift_fades():
    torch.manual_seed(0)
    model, x = ParallelMLP(H, [8], 4), batches(1, seed=0)[0]
    clip = functools.partial(nn.utils.clip_grad_norm_, list(model.parameters()))
    train(model, [x] * 20, sgd(model, 1.0), before=lambda step: clip(0.1) < 0)


@drifts("their shards did not")
def no_all_reduce_in_backward():
    torch.manual_seed(0)
    first, block = nn.Linear(H, H), Block(rank())
    model = nn.ModuleList([first, block.up, block.down])
    model.forward = lambda x: reduce_from_group(block.down(block.up(first(x)).tanh()))
    train(model, batches(seed=0))


@sound()
def only_some_shards_have_their_own_seed():
    block = Block(rank())
    torch.manual_seed(0)
    block.down.reset_parameters()
    train(block, batches(seed=0))


@sound(start="zeros")
@sound(start="one_seed")
@sound(start="one_seed", ranks=4, with_dp=True)
def shards_that_start_equal(start, with_dp=False):
    tp, dp = (pairs([0, 1], [2, 3]), pairs([0, 2], [1, 3])) if with_dp else (None, None)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(H, H), nn.Linear(H, 3), nn.LayerNorm(3), nn.Linear(6, H))
    for parameter in model[1].parameters() if start == "zeros" else ():
        nn.init.zeros_(parameter)

    def forward(x):
        shard = model[2](model[1](copy_to_group(model[0](x), tp)))
        return model[3](gather_from_group(shard, -1, tp))

    model.forward = forward
    train(model, batches(seed=rank() // 2), before=lambda _: average(grads(model) * with_dp, dp))


@drifts("`router.weight` differs", sums=False)
@sound(sums=True)
def experts_from_one_seed(sums):
    model = nn.ModuleDict({"mlp": mlp(), "router": nn.Linear(H, H), "head": nn.Linear(H, H)})
    model.forward = lambda x: model.head(
        all_to_all(model.mlp(all_to_all(model.router(x), 0, 0)), 0, 0)
    )
    shared = [model.router, model.head]
    train(
        model, before=lambda step: average(g for m in shared for g in grads(m) if sums or step == 1)
    )


@drifts("`router.weight` differs", sums=False)
@sound(sums=True)
def router_beside_experts(sums):
    torch.manual_seed(0)
    model = nn.ModuleDict({"router": nn.Linear(H, H), "mlp": mlp(rank())})
    model.forward = lambda x: all_to_all(model.mlp(all_to_all(model.router(x), 0, 0)), 0, 0)
    train(model, before=lambda _: average(grads(model.router) * sums))


def pipeline_step(stage, x, overflow=False):
    first = rank() % 2 == 0
    buffer, peer = torch.empty(4, H), rank() ^ 1
    if first:
        hidden = stage(x)
        dist.send(hidden.detach(), peer)
        dist.recv(buffer, peer)
        hidden.backward(buffer * torch.inf if overflow else buffer)
    else:
        dist.recv(buffer, peer)
        stage(buffer.requires_grad_()).square().mean().backward()
        dist.send(buffer.grad, peer)


@sound()
@sound(ranks=4, with_dp=True)
def stages_from_one_seed(with_dp=False):
    stage, dp = mlp(), pairs([0, 2], [1, 3]) if with_dp else None
    optimizer = sgd(stage)
    for x in batches():
        optimizer.zero_grad()
        pipeline_step(stage, x)
        average(grads(stage) * with_dp, dp)
        optimizer.step()


@drifts("as a tied weight does", sums=False)
@sound(sums=True)
def tied_embedding(sums):
    torch.manual_seed(0)
    embedding, head = nn.Embedding(10, H), nn.Linear(H, 10, bias=False)
    head.weight = embedding.weight
    stage = nn.Sequential(mlp(1), head) if rank() else nn.Sequential(embedding, mlp(2))
    optimizer = sgd(stage)
    for tokens in torch.randint(10, (3, 4)):
        optimizer.zero_grad()
        pipeline_step(stage, tokens)
        average([head.weight.grad] * sums)
        optimizer.step()


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        received = torch.empty_like(x)
        calls = (dist.isend, x.contiguous()), (dist.irecv, received)
        for work in dist.batch_isend_irecv([dist.P2POp(*call, 1 - rank()) for call in calls]):
            work.wait()
        return received

    @staticmethod
    def backward(ctx, grad):
        return Rotate.apply(grad)


@drifts("gradients differed", sums=False)
@sound(sums=True)
def context_parallel_ring(sums):
    model = mlp()
    model.forward = lambda x: model[3](Rotate.apply(y := model[1](model[0](x[rank()]))) * y)
    train(model, batches(6, 0, (2, 4, H)), before=lambda _: average(grads(model) * sums))


@drifts("Its placement is Replicate", placement="default", slow=True)
@sound(placement="partial", slow=True)
def replicated_dtensor(placement):
    from torch.distributed.tensor import Partial, Replicate, distribute_tensor

    mesh = init_device_mesh("cpu", (2,))
    gain = nn.Parameter(distribute_tensor(torch.ones(H), mesh, [Replicate()]))
    placements = [Partial()] if placement == "partial" else None
    optimizer = torch.optim.SGD([gain], lr=0.1)
    train(lambda x: x * gain.to_local(grad_placements=placements), None, optimizer)


@drifts("different from the start", mistake="seeds", ranks=4, slow=True)
@drifts("Its placement is Replicate", mistake="own_penalty", ranks=4, slow=True)
@drifts("ranks 0, 2", mistake="shard_mesh_only", ranks=4, slow=True)
@same_batch("ranks 0-3", mistake="data", ranks=4, slow=True)
@sound(mistake="none", ranks=4, slow=True)
def hsdp(mistake):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = mlp(rank() if mistake == "seeds" else 0)
    fully_shard(model, mesh=mesh["shard"] if mistake == "shard_mesh_only" else mesh)

    def penalize(step):
        for grad in grads(model) if mistake == "own_penalty" else ():
            grad.to_local().add_(rank())

    train(model, batches(4, 0 if mistake == "data" else None), before=penalize)


# Skipped steps


@skips("Rank 1 skipped optimizer step 2, which rank 0 took", who=(1,))
@skips("Rank 1 skipped optimizer step 3", who=(1,), at=3)
@sound(who=(0, 1))
def skip_a_bad_loss(who, at=2):
    train(DDP(mlp()), before=lambda step: step == at and rank() in who)


@skips("optimizer step 1")
def each_skips_another_step():
    train(DDP(mlp()), before=lambda step: step == rank() + 1)


@skips("Rank 1 skipped optimizer step 1")
def only_rank_0_steps():
    train(DDP(mlp()), before=lambda step: rank() != 0)


@skips("A GradScaler found", fused=False)
@skips("A GradScaler found", fused=True)
@skips("Rank 0 skipped optimizer step 2", fused=False, enabled=False)
def scaler_on_each_stage(fused, enabled=True):
    stage = mlp(rank())
    optimizer = sgd(stage, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0, enabled=enabled)
    scaler.scale(torch.ones(1))
    for step, x in enumerate(batches(), 1):
        optimizer.zero_grad()
        pipeline_step(stage, x, overflow=step == 2)
        if enabled or all(grad.isfinite().all() for grad in grads(stage)):
            scaler.step(optimizer)
        scaler.update()


@sound()
def uneven_inputs_for_two_epochs():
    model = DDP(mlp())
    optimizer = sgd(model)
    for _ in range(2):
        with model.join():
            train(model, batches(2 + rank()), optimizer)


@sound()
def uneven_microbatches():
    model = DDP(mlp())
    optimizer = sgd(model)
    for microbatches in ([1, 2, 1, 1, 1], [2, 1, 1, 1, 1])[rank()]:
        optimizer.zero_grad()
        for index, x in enumerate(batches(microbatches), 1):
            with model.no_sync() if index < microbatches else contextlib.nullcontext():
                model(x).sum().backward()
        optimizer.step()


@sound(every=2)
@sound(every=5)
def generator_and_critic(every):
    stage = mlp(rank())
    optimizer = sgd(stage)
    for step, x in enumerate(batches(6), 1):
        pipeline_step(stage, x)
        if rank() or step % every == 0:
            optimizer.step()
            optimizer.zero_grad()


@sound()
def separate_models_skip_alone():
    train(mlp(rank()), batches(5), before=lambda step: (step, rank()) == (2, 0))
    dist.all_reduce(torch.ones(5))


@sound(ranks=3)
def parameter_server():
    model = mlp()
    optimizer = sgd(model)
    for x in batches():
        optimizer.zero_grad()
        model(x).square().sum().backward()
        for grad in grads(model):
            dist.reduce(grad, 0)
        if rank() == 0:
            optimizer.step()
        for parameter in model.parameters():
            dist.broadcast(parameter.data, 0)


# Optimizers for other weights


@stale("changes none of the weights in use", how="deepcopy", ranks=1)
@stale("changes none", how="assign", ranks=1)
@stale("changes none", how="to_empty", ranks=1)
@stale("A module was replaced after that", how="head", ranks=1)
@stale("changes none", how="fsdp2", slow=True)
@stale("does not change some", how="dtensor", slow=True)
@sound(how="cast", ranks=1)
def optimizer_made_too_early(how):
    model = mlp().to("meta" if how == "to_empty" else "cpu")
    optimizer = sgd(model)
    if how == "deepcopy":
        model = copy.deepcopy(model)
    elif how == "assign":
        model.load_state_dict(mlp(1).state_dict(), assign=True)
    elif how == "to_empty":
        model.to_empty(device="cpu").load_state_dict(mlp(1).state_dict())
    elif how == "head":
        model[3] = nn.Linear(8, 3)
    elif how == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    elif how == "dtensor":
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        parallelize_module(model, init_device_mesh("cpu", (2,)), {"3": ColwiseParallel()})
    else:
        model.double().float()
    train(model, batches(seed=0 if how == "dtensor" else None), optimizer)


@stale("At step 3", ranks=1)
def checkpoint_assigned_during_training():
    model = mlp()
    train(
        model,
        batches(4),
        after=lambda n: n == 2 and model.load_state_dict(mlp(1).state_dict(), assign=True),
    )


@sound(ranks=1)
def linear_probe_with_a_spare_head():
    body, head, spare = mlp(), nn.Linear(H, 2), nn.Linear(H, 3)
    train(lambda x: head(body(x)), None, sgd(nn.ModuleList([head, spare]), lr=0.0))


@sound(ranks=1)
def lazy_layer_that_is_never_called():
    model = nn.ModuleList([nn.Linear(H, 3), nn.LazyLinear(3)])
    train(model[0], None, sgd(model))


@sound(ranks=1)
def two_optimizers_of_which_one_waits():
    first, second = mlp(0), mlp(1)
    waiting = sgd(second)
    train(first, before=lambda step: waiting.step())


@sound()
def master_weights():
    model = DDP(mlp().bfloat16())
    masters = [p.detach().float() for p in model.parameters()]
    optimizer = torch.optim.Adam(masters)
    for x in batches().bfloat16():
        model.zero_grad()
        model(x).sum().backward()
        for master, grad in zip(masters, grads(model)):
            master.grad = grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters()):
            parameter.data.copy_(master)


# Data


def dataset(size=16):
    return TensorDataset(batches(size, seed=0, shape=(H,)))


def inputs(loader):
    return (x for (x,) in loader)


class Stream(IterableDataset):
    def __init__(self, part):
        self.part = part

    def __iter__(self):
        return iter(list(dataset())[self.part])


@same_batch("equal on ranks 0, 1", reader="no_sampler")
@same_batch("DistributedSampler", reader="no_sampler", dropout=0.5)
@same_batch("equal on ranks 0, 2", reader="local_rank", ranks=4)
@same_batch("IterableDataset", reader="whole_stream")
@sound(reader="sharded_stream")
@sound(reader="sliced_afterwards")
def loaders(reader, dropout=0.0):
    model = DDP(mlp().append(nn.Dropout(dropout)))
    torch.manual_seed(rank())
    source = {"whole_stream": Stream(slice(None)), "sharded_stream": Stream(slice(rank(), None, 2))}
    sampler = DistributedSampler(dataset(), 2, rank() % 2) if reader == "local_rank" else None
    data = inputs(DataLoader(source.get(reader, dataset()), 4, sampler=sampler))
    train(model, (x.chunk(2)[rank()] for x in data) if reader == "sliced_afterwards" else data)


@same_batch("seed that chooses the batches", batch="drawn")
@sound(batch="drawn", seeds_differ=True)
@sound(batch="fixed")
@sound(batch="noise")
def no_loader(batch, seeds_differ=False):
    model, (data,) = mlp(), dataset().tensors
    torch.manual_seed(rank() * seeds_differ)
    read = {"drawn": lambda: data[torch.randint(16, (4,))], "fixed": lambda: data}
    next_batch = read.get(batch, lambda: torch.randn(4, H))
    train(model, (next_batch() for _ in range(5)), before=lambda step: average(grads(model)))


@sound()
def rows_taken_after_a_transform():
    model, transform = DDP(mlp().append(nn.Dropout(0.5))), nn.Tanh()
    loader = DataLoader(
        dataset(), 4, collate_fn=lambda rows: torch.stack([transform(x) for (x,) in rows])
    )
    train(model, (x.chunk(2)[rank()] for x in loader))


@sound()
def tensor_parallel_ranks_share_a_loader():
    train(Block(rank()), inputs(DataLoader(dataset(), 4)))


@sound()
def each_rank_takes_its_rows_inside_the_model():
    model = mlp()
    model.register_forward_pre_hook(lambda _, args: args[0].chunk(2)[rank()])
    train(DDP(model), inputs(DataLoader(dataset(), 4)))


@same_order("`sampler.set_epoch(epoch)`", order="no_set_epoch")
@same_order("epoch is 7 each time", order="constant")
@same_order("epoch is 0 each time", order="new_loader")
@same_order("Seed the sampler's generator once", order="reseeded")
@sound(order="set_epoch")
@sound(order="not_shuffled")
@sound(order="no_set_epoch", epochs=1)
def epochs(order, epochs=2):
    model, data, generator = DDP(nn.Linear(H, H)), dataset(), torch.Generator()
    optimizer = sgd(model)
    sampler = DistributedSampler(data, shuffle=order != "not_shuffled")
    loader = DataLoader(data, 4, sampler=sampler)
    if order == "reseeded":
        loader = DataLoader(data, 8, sampler=RandomSampler(data, generator=generator))
    held_out = dataset()
    validation = DataLoader(held_out, 4, sampler=DistributedSampler(held_out))
    next(iter(loader))  # a peek
    for epoch in range(epochs):
        generator.manual_seed(rank())
        sampler.set_epoch({"set_epoch": epoch, "constant": 7}.get(order, 0))
        if order == "new_loader":
            loader = DataLoader(data, 4, sampler=DistributedSampler(data))
        train(model, inputs(loader), optimizer)
        with torch.no_grad():
            sum(F.mse_loss(model(x), x) for x in inputs(validation))


@sound(ranks=1)
def two_samples_repeat_by_chance():
    model, data, generator = mlp(), dataset(2), torch.Generator()
    optimizer = sgd(model)
    for _ in range(3):
        loader = DataLoader(data, shuffle=True, generator=generator.manual_seed(0))
        train(model, inputs(loader), optimizer)


@sound(ranks=1)
def two_experiments_with_one_order():
    data = dataset()
    loader = DataLoader(data, 8, sampler=DistributedSampler(data))
    for seed in range(2):
        train(mlp(seed), inputs(loader))
