"""The watch of optimizer steps and data finds each mistake, and nothing in its sound twin."""

import gc
import weakref

import pytest
import torch

import mplearn
from mplearn.tracing.watches import Monitor
from mplearn.watching.steps.history import History, Milestone
from mplearn.watching.steps.watch import StepWatch
from tests.support import line_of, one_line
from tests.watching import training_programs as programs
from tests.watching.training_programs import CASES

ON_PROCESSES = [
    "ddp-bypass=True",
    "scaler_on_each_stage-fused=False",
    "local_sgd-period=2-steps=5",
    "loaders-reader=no_sampler",
]


def check(case, **options):
    hazards = mplearn.run(case.program, case.ranks, **options).hazards
    assert [hazard.kind for hazard in hazards] == ([case.kind] if case.kind else [])
    assert all(case.says in one_line(hazard) for hazard in hazards)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.full] * c.is_slow) for name, c in CASES.items()],
)
def test_a_mistake_is_found_and_its_twin_is_not(name):
    check(CASES[name], processes=False)


@pytest.mark.full
@pytest.mark.parametrize("name", ON_PROCESSES)
def test_ranks_may_be_processes(name):
    check(CASES[name], processes=True)


def test_a_hazard_has_the_programs_lines():
    (hazard,) = mplearn.run(programs.optimizer_made_too_early, 1, args=("head",)).hazards
    assert str(hazard.location).endswith(line_of(programs.train, "optimizer.step()"))
    assert line_of(programs.sgd, "SGD(") in hazard.message
    assert line_of(programs.optimizer_made_too_early, "model[3] =") in hazard.message


def test_the_watch_can_be_turned_off():
    assert mplearn.run(programs.by_hand, 2, args=("nothing",), watch=False).hazards == []


def test_a_script_may_ignore_a_kind(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('nccl')\n"
        "torch.cuda.set_device(dist.get_rank())\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).cuda())\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "model.module(torch.randn(2, 4, device='cuda')).sum().backward()\n"
        "optimizer.step()\n"
    )
    with pytest.raises(mplearn.Error, match=r"replica_drift(.|\n)*train.py:7"):
        mplearn.run_script(script, 2, strict=True)
    assert mplearn.run_script(script, 2, strict=True, ignore=["replica_drift"]).ignored == 1


def test_it_keeps_no_tensor_alive_and_draws_no_random_numbers():
    def program():
        model = programs.mlp()
        programs.train(model, (torch.randn(4, programs.H) for _ in range(3)))
        weight = weakref.ref(model[0].weight)
        del model
        gc.collect(0)
        return weight() is None, torch.rand(()).item()

    watched, plain = (mplearn.run(program, 1, watch=watch).results for watch in (True, False))
    assert watched == plain and watched[0][0]


def test_parameters_can_still_be_swapped():
    def program():
        model = programs.mlp()
        optimizer = programs.sgd(model)
        model[0] = model[0]
        programs.train(model, None, optimizer)
        torch.utils.swap_tensors(model[0].bias, torch.nn.Parameter(torch.zeros(8)))
        return model[0].bias.sum().item()

    assert mplearn.run(program, 1).results == [0]


def test_a_step_that_raises_does_not_end_the_watch():
    def program():
        model = programs.DDP(programs.mlp())
        optimizer = programs.sgd(model)
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        programs.train(model.module, None, optimizer)

    assert [hazard.kind for hazard in mplearn.run(program, 2).hazards] == ["replica_drift"]


def test_a_long_run_is_looked_at_rarely(monkeypatch):
    sightings = []
    monitor = Monitor()
    monitor.seen = sightings.append
    monkeypatch.setattr(StepWatch, "monitor", lambda self, world_size: monitor)
    mplearn.run(lambda: programs.train(torch.nn.Linear(programs.H, 1), programs.batches(100)), 1)
    (history,) = (each for each in sightings if isinstance(each, History))
    assert history.optimizers[0].count == 100
    assert sum(isinstance(each, Milestone) for each in sightings) < 20
    assert len(history.weights[0].looks) == 17
