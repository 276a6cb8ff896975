"""Which lines a report shows when the call is not in the program's own code."""

import functools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import mplearn
from tests.support import line_of, one_line

PACKAGE = """
import torch, torch.distributed as dist

def step(size, depth=12):
    if depth:
        return step(size, depth - 1)
    dist.all_reduce(torch.ones(size, 2).T)
"""


def in_a_package(size):
    names = {}
    exec(compile(PACKAGE, "/env/site-packages/framework/steps.py", "exec"), names)
    names["step"](size)


def test_a_hazard_in_a_package_shows_the_programs_line_too():
    (hazard,) = mplearn.run(in_a_package, 2, (3,)).hazards
    text = one_line(pickle.loads(pickle.dumps(hazard)))
    assert "ranks 0, 1 framework/steps.py:7 (called from" in text
    assert line_of(in_a_package, '["step"]') in text


@pytest.mark.parametrize("size", [lambda: 2 + dist.get_rank(), lambda: -1])
def test_so_does_an_error(size):
    with pytest.raises(mplearn.Error) as failure:
        mplearn.run(lambda: in_a_package(size()), 2)
    assert "framework/steps.py:7" in str(failure.value)
    assert line_of(in_a_package, '["step"]') in str(failure.value)


@pytest.mark.parametrize(
    ("call", "file"),
    [
        (functools.partial(dist.all_reduce, op=dist.ReduceOp.BOR), "distributed_c10d.py"),
        (
            functools.partial(functional.all_reduce_inplace, op="bor", group="0"),
            functional.__file__,
        ),
    ],
)
def test_with_no_line_of_the_program_it_shows_torchs(call, file):
    (hazard,) = mplearn.run(call, 2, (torch.ones(2).int(),)).hazards
    assert hazard.location.file.endswith(file) and "reduce" in hazard.location.source
