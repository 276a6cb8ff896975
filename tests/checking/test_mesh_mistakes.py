"""Mistakes that take two kinds of parallelism, or a pipeline and a checkpoint."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard

import mplearn
from mplearn.checking import OnRank
from mplearn.parallel import ParallelMLP
from tests.checking.handwritten import assert_lead, randn

TOKENS = torch.randperm(16).view(8, 2)


class WithLoss(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().sum()


def pair_of(*pairs):
    groups = [dist.new_group(pair) for pair in pairs]
    return next(group for group, pair in zip(groups, pairs) if dist.get_rank() in pair)


def one_f_one_b_with_replicas(in_cool_down):
    """Ranks 0 and 1 have the first stage, and ranks 2 and 3 the last."""

    def step(stage, tokens):
        (last, replica), replicas = divmod(dist.get_rank(), 2), pair_of([0, 1], [2, 3])
        other, microbatches = (dist.get_rank() + 2) % 4, tokens.chunk(2)[replica].chunk(2)
        loss = torch.zeros(())

        def exchange(*ops):
            for work in dist.batch_isend_irecv([dist.P2POp(op, x, other) for op, x in ops]):
                work.wait()

        def synchronise():
            for parameter in stage.parameters():
                dist.all_reduce(parameter.grad, group=replicas)

        dist.barrier()
        arrived = torch.empty(2, 2, 4)
        if last:  # no warm-up and no cool-down
            exchange((dist.irecv, arrived))
            for more in True, False:
                x = arrived.clone().requires_grad_()
                (term := stage(x).square().sum()).backward()
                loss += term.detach()
                exchange((dist.isend, x.grad), *[(dist.irecv, arrived)] * more)
        else:
            exchange((dist.isend, (first := stage(microbatches[0])).detach()))
            second = stage(microbatches[1])
            exchange((dist.isend, second.detach()), (dist.irecv, arrived))
            first.backward(arrived.clone())
            exchange((dist.irecv, arrived))  # the cool-down
            second.backward(arrived)
            if in_cool_down:
                synchronise()
        if not in_cool_down:
            synchronise()
        dist.all_reduce(loss)
        return loss

    model = WithLoss(nn.Embedding(16, 4), nn.Linear(4, 3))
    return mplearn.compare(model, lambda full: full[dist.get_rank() // 2], TOKENS, [4], step=step)


def test_the_last_stage_never_synchronises_with_its_replicas():
    assert one_f_one_b_with_replicas(in_cool_down=False)
    report = one_f_one_b_with_replicas(in_cool_down=True)
    assert_lead(report, "partial_gradient", "stage_gradients_not_summed", (2, 3), "0, 1")


def tensor_and_data_parallel(rows_of, factor=1):
    def shard(full):
        mlp = ParallelMLP.from_sequential(nn.Sequential(*list(full)[1:]), pair_of([0, 1], [2, 3]))
        return nn.Sequential(full[0], mlp)

    def step(model, tokens):
        replicas = pair_of([0, 2], [1, 3])
        (loss := (factor * model(rows_of(tokens))).square().sum()).backward()
        for tensor in [loss := loss.detach(), *(p.grad for p in model.parameters())]:
            dist.all_reduce(tensor, group=replicas)
        return loss

    model = WithLoss(nn.Embedding(16, 4), nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 3))
    return mplearn.compare(model, shard, TOKENS, [4], step=step)


def test_data_sharded_by_world_rank():
    def by_replica(tokens):
        return tokens.chunk(2)[dist.get_rank() // 2]

    assert tensor_and_data_parallel(by_replica)
    assert_lead(tensor_and_data_parallel(by_replica, factor=1.1), "wrong_output", "unknown")
    report = tensor_and_data_parallel(lambda tokens: tokens.chunk(4)[dist.get_rank()])
    assert_lead(report, "wrong_output", "data_sharded_by_global_rank", "ranks 0, 1", "2, 3")

    mlp = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 3))
    report = mplearn.compare(mlp, ParallelMLP.from_sequential, randn(6, 4), [3], Shard(0), Shard(0))
    assert_lead(report, "wrong_output", "data_sharded_by_global_rank", "0-2")


class Stage(nn.Module):
    def __init__(self, checkpoint, first):
        super().__init__()
        self.layers = nn.ModuleDict({str(first + i): nn.Linear(4, 4) for i in range(2)})
        self.layers.load_state_dict(checkpoint, strict=False)

    @torch.no_grad()
    def forward(self, x):
        if dist.get_rank():
            dist.recv(x := torch.empty(3, 4), 0)
        x = nn.Sequential(*self.layers.values())(x)
        return x if dist.get_rank() else dist.send(x, 1)


def test_checkpoint_keys_numbered_within_a_stage():
    model, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))), randn(3, 4)

    def load(first):
        def shard(full):
            return Stage(full.state_dict(), first())

        return mplearn.compare(model, shard, x, [2], OnRank(0), OnRank(-1))

    kinds = {finding.kind for finding in load(lambda: 2 * dist.get_rank()).findings}
    assert kinds == {"missing_gradient"}  # these stages only run forward
    facts = "`0.weight`", "0, 1"
    assert_lead(
        load(lambda: 0), "unowned_parameter", "layers_numbered_per_stage", *facts, tensor="2.weight"
    )
    dropped = mplearn.compare(model, lambda full: full[:2], x, [2])
    assert_lead(dropped, "unowned_parameter", "missing_parameter")
