"""An order that depends on the hash seed is found, although simulated ranks share one seed."""

import ast
import functools
import os
from pathlib import Path
from unittest import mock

import pytest

import mplearn
from tests.support import one_line

SCRIPT = Path(__file__).with_name("set_script.py")
FAULTY = [
    node
    for node in ast.parse(SCRIPT.read_text()).body
    if getattr(node, "name", "").startswith("faulty_")
]
FORMS = [False, pytest.param(True, marks=pytest.mark.full)]


@functools.cache
def hazards(processes, *args, seed="random"):
    with mock.patch.dict(os.environ, PYTHONHASHSEED=seed):
        return mplearn.run_script(SCRIPT, 2, args, gpus=False, processes=processes).hazards


def within(function, found):
    return [h for h in found if function.lineno <= h.location.line <= function.end_lineno]


@pytest.mark.parametrize("processes", FORMS)
@pytest.mark.parametrize("function", FAULTY, ids=lambda function: function.name)
def test_each_use_of_a_sets_order_is_one_hazard(function, processes):
    (hazard,) = within(function, hazards(processes))
    assert (hazard.kind, hazard.ranks) == ("hash_order", (0, 1))


@pytest.mark.parametrize("processes", FORMS)
def test_sound_uses_of_sets_pass(processes):
    assert hazards(processes, "--fixed") == []


def test_a_fixed_seed_leaves_only_the_addresses():
    found = hazards(False, seed="0")
    left = {function.name.removeprefix("faulty_") for function in FAULTY if within(function, found)}
    assert left == {"parameters", "dtypes", "zero", "optimizer_state"}


def test_an_order_is_followed_into_a_module_that_stays_as_it_was(tmp_path):
    (tmp_path / "helpers.py").write_text(
        '"""Its docstring."""\n'
        "from __future__ import annotations\n"
        "import torch, torch.distributed as dist\n"
        "def reduce(names):\n"
        "    for name in names:\n"
        "        dist.all_reduce(torch.ones(1))\n"
    )
    (tmp_path / "train.py").write_text(
        "import torch.distributed as dist, helpers\n"
        "dist.init_process_group('gloo')\n"
        "assert helpers.__doc__ == 'Its docstring.'\n"
        "helpers.reduce(list({'loss', 'norm'}))\n"
    )
    (hazard,) = mplearn.run_script(tmp_path / "train.py", 2).hazards
    assert all(words in one_line(hazard) for words in ("helpers.py:6", "train.py:4", "sorted"))
    assert not list(tmp_path.glob("__pycache__/*"))


@pytest.mark.full
@pytest.mark.parametrize(
    ("method", "seed", "count"), [("spawn", "random", 1), ("spawn", "0", 0), ("fork", "random", 0)]
)
def test_a_parent_can_give_its_ranks_one_seed(method, seed, count, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (tmp_path / "train.py").write_text(
        "import os, torch, torch.distributed as dist, torch.multiprocessing as mp\n"
        "def work(rank):\n"
        "    dist.init_process_group('gloo', 'tcp://127.0.0.1:29500', rank=rank, world_size=2)\n"
        "    for name in {'loss', 'norm'}:\n"
        "        dist.all_reduce(torch.ones(1))\n"
        "if __name__ == '__main__':\n"
        f"    os.environ['PYTHONHASHSEED'] = {seed!r}\n"
        f"    mp.start_processes(work, nprocs=2, start_method={method!r})\n"
    )
    assert len(mplearn.run_script(tmp_path / "train.py", 2).hazards) == count


COMPILED = """
import torch, torch.distributed as dist
class Model(torch.nn.ModuleList):
    def forward(self, x):
        for index, layer in enumerate(self):
            x = layer(x)[index:]
        return torch.stack([x * len(name) for name in {"a", "b"}])
dist.init_process_group("gloo")
kept = list({"loss", "norm"})
model, x = Model([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)]), torch.ones(3, 2)
assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))
assert torch.equal(torch.export.export(model, (x,), strict=True).module()(x), model(x))
dist.destroy_process_group()
"""


@pytest.mark.full
@pytest.mark.parametrize("backend", ["sim", "gloo"])
def test_rewritten_code_compiles_to_one_graph(backend, tmp_path):
    (tmp_path / "train.py").write_text(COMPILED)
    assert mplearn.run_script(tmp_path / "train.py", 2, backend=backend, gpus=False).hazards == []
