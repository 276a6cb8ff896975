"""A script is judged by the backend that it asked for."""

import pytest

import mplearn
from mplearn.tracing.hazard_kinds import KINDS
from tests.support import one_line

HEAD = """
import os, sys, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
gpu = torch.device("cuda", rank)
torch.cuda.set_device(gpu)

def gloo_only(device=gpu, group=None):
    dist.all_reduce(torch.ones(2, device=device).int(), dist.ReduceOp.AVG, group)

def nccl_only(device=gpu, group=None):
    dist.all_reduce(torch.ones(2, device=device).int(), dist.ReduceOp.BOR, group)

def start(op, peer, group=None, batched=False, device=gpu):
    x = torch.ones(2, device=device)
    if batched:
        return dist.batch_isend_irecv([dist.P2POp(op, x, peer, group)])
    return [op(x, peer, group)]

def wait(handles):
    for handle in handles:
        handle.wait()

def half_batched(group=None):
    if rank < 2:
        wait(start(dist.irecv if rank else dist.isend, 1 - rank, group, batched=rank == 0))

def ring(**options):
    wait(start(dist.isend, (rank + 1) % 3, **options) + start(dist.irecv, (rank - 1) % 3, **options))

def connect_neighbours():
    for sender in range(3):
        if rank in (sender, (sender + 1) % 3):
            op, peer = (dist.isend, (rank + 1) % 3) if rank == sender else (dist.irecv, sender)
            wait(start(op, peer))

def a_group_for_each_direction():
    groups = dist.new_group(), dist.new_group()
    if rank < 2:
        wait(start(dist.isend, 1 - rank, groups[rank]) + start(dist.irecv, 1 - rank, groups[1 - rank]))

def fsdp():
    from torch.distributed.fsdp import fully_shard
    model = fully_shard(torch.nn.Linear(3, 3), mesh=dist.init_device_mesh("cuda", (3,)))
    model.set_gradient_divide_factor(2.0)
    model(torch.ones(1, 3, device=gpu)).sum().backward()
    assert model.bias.grad.to_local().item() == 3 / 2

eval(f"dist.init_process_group({sys.argv[1]})")
exec(sys.argv[2])
"""
NCCL, BOUND, GLOO, MIXED = "'nccl'", "'nccl', device_id=gpu", "'gloo'", "'cpu:gloo,cuda:nccl'"
UNSUPPORTED, ELSEWHERE = [("unsupported", True)], [("unsupported", False)]


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("strict") / "script.py"
    path.write_text(HEAD)
    return path


@pytest.mark.parametrize(
    ("init", "code", "expected"),
    [
        (NCCL, "gloo_only()", ELSEWHERE),
        (NCCL, "nccl_only()", UNSUPPORTED),
        (GLOO, "gloo_only()", UNSUPPORTED),
        (GLOO, "nccl_only()", ELSEWHERE),
        *[(init, "gloo_only()", ELSEWHERE) for init in (MIXED, "", "device_id=gpu")],
        *[(init, "gloo_only('cpu')", UNSUPPORTED) for init in (MIXED, "")],
        (MIXED, "nccl_only('cpu')", ELSEWHERE),
        (MIXED, "nccl_only()", UNSUPPORTED),
        (
            NCCL,
            "gloo_only(); gloo_only('cpu', dist.new_group(backend='gloo'))",
            ELSEWHERE + UNSUPPORTED,
        ),
        *[(init, "fsdp()", ELSEWHERE) for init in (NCCL, MIXED, "")],
        (GLOO, "fsdp()", UNSUPPORTED),
        (NCCL, "half_batched()", [("half_batched", True), ("early_batch", True)]),
        (BOUND, "half_batched()", []),
        (BOUND, "half_batched(dist.new_group())", []),
        (NCCL, "half_batched(dist.new_group(device_id=gpu))", []),
        *[(init, "ring()", [("ordering", True)]) for init in (NCCL, BOUND)],
        (GLOO, "ring(device='cpu')", [("ordering", False)]),
        (MIXED, "dist.barrier(); ring(device='cpu')", [("ordering", False)]),
        # Each pair has a communicator of its own, unless the group is bound.
        (NCCL, "connect_neighbours(); ring()", []),
        (BOUND, "connect_neighbours(); ring()", [("ordering", True)]),
        (BOUND, "a_group_for_each_direction()", []),
        (NCCL, "a_group_for_each_direction()", [("ordering", True)]),
        (GLOO, "rank < 2 and dist.new_group([0, 1])", [("group_creation", False)]),
        (BOUND, "rank < 2 and dist.new_group([0, 1])", [("group_creation", True)]),
    ],
)
def test_a_hazard_applies_on_the_backend_of_its_call(script, init, code, expected):
    hazards = mplearn.run_script(script, 3, [init, code]).hazards
    assert [(hazard.kind, hazard.applies) for hazard in hazards] == expected
    assert all(("does not apply" in str(hazard)) != hazard.applies for hazard in hazards)


def test_strict_raises_and_ignore_leaves_out(script):
    arguments = [NCCL, "gloo_only(); ring()"]
    with pytest.raises(mplearn.Error, match="has 1 hazard") as caught:
        mplearn.run_script(script, 3, arguments, strict=True)
    assert "Wait cycle" in str(caught.value) and "averages" not in str(caught.value)
    assert caught.value.run.summary().endswith("1 hazard, 1 note about gloo")
    run = mplearn.run_script(script, 3, arguments, strict=True, ignore=["ordering"])
    assert [hazard.kind for hazard in run.hazards] == ["unsupported"]
    assert run.summary().endswith("no hazards, 1 note about gloo, 1 ignored")
    run = mplearn.run_script(script, 3, [GLOO, "ring(device='cpu')"], strict=True)
    assert run.summary().endswith("1 hazard (1 only on NCCL)")


def test_an_unknown_kind_is_refused_with_the_kinds(script):
    with pytest.raises(mplearn.UsageError, match="Cannot ignore 'orderin'") as caught:
        mplearn.run_script(script, 3, ignore="orderin")
    assert all(kind in str(caught.value) for kind in KINDS)


def test_the_command(script, cli):
    arguments = script, NCCL, "gloo_only(); ring(); half_batched()"
    ignore = "--ignore", "ordering", "--ignore", "half_batched"
    done = cli("run", "-n", "3", "--strict", *ignore, *arguments)
    assert done.returncode == 0 and "2 ignored" in done.stderr
    assert "does not apply here: the script asked for NCCL" in one_line(done.stderr)
    assert cli("run", "-n", "3", "--strict", *ignore[:2], *arguments).returncode == 1
