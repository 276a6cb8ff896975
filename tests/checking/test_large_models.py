"""A large model's tensors go through files and are judged in chunks, with the same verdicts."""

import subprocess
import sys
import tempfile

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import mplearn
from mplearn.checking.explaining import weighting
from mplearn.checking.judging import error_patterns, ownership, tensor_diff
from mplearn.checking.running import footprint, stash
from tests.checking.handwritten import Block, SplitBlock, randn, sum_gradients
from tests.checking.test_compare import FlatAndPadded, mlp
from tests.support import ROOT


def spoiling(change):
    return {"after_backward": lambda block: change(block.w2.grad)}


def resized(full):
    for parameter in full.parameters():
        values, storage = parameter.detach().clone(), parameter.untyped_storage()
        storage.resize_(0).resize_(values.nbytes)
        parameter.data.copy_(values)
    return full


@pytest.mark.parametrize("count", [3, pytest.param(9, marks=pytest.mark.full)])
def test_files_and_chunks_change_no_report(count, monkeypatch, tmp_path):
    block, sgd = Block(), {"optimizer": lambda module: torch.optim.SGD(module.parameters(), 0.1)}
    cases = [
        (block, SplitBlock, 6, {}),
        (block, resized, 6, sgd),
        (block, lambda full: SplitBlock(full, enter=lambda x: x), 6, {}),
        (block, SplitBlock, 6, spoiling(lambda grad: grad.mul_(3))),
        (block, SplitBlock, 6, spoiling(lambda grad: grad.copy_(grad.flip(0)))),
        (block, SplitBlock, 6, spoiling(lambda grad: grad[4, 1:].add_(1))),
        (block, SplitBlock, 6, {"after_backward": sum_gradients}),
        (block, lambda full: full, 6, {"input": Shard(0), "output": Shard(0)}),
        (mlp(), FlatAndPadded, 5, {}),
    ]

    def reports():
        return [
            mplearn.compare(model, shard, randn(4, width), [2], **options)
            for model, shard, width, options in cases[:count]
        ]

    in_memory = reports()
    assert [report.passed for report in in_memory] == ([True] * 2 + [False] * 6 + [True])[:count]
    monkeypatch.setattr(stash, "LARGE_MODEL", 0)
    monkeypatch.setattr(stash, "_LARGE_TENSOR", 7)
    monkeypatch.setattr(stash.Stash, "tidy", lambda self: None)  # which only takes time here
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for module in ownership, tensor_diff, error_patterns, weighting:
        monkeypatch.setattr(module, "CHUNK", 16)
    assert [*map(str, reports())] == [*map(str, in_memory)]
    assert not list(tmp_path.glob("mplearn-compare-*"))


def test_a_full_disk_leaves_the_tensor_in_memory(tmp_path):
    tensor = torch.ones(2**12, dtype=torch.float64)
    assert isinstance(stash.Stash(str(tmp_path)).keep(tensor), stash.Stored)
    assert stash.Stash(str(tmp_path / "gone")).keep(tensor).equal(tensor)


def test_it_warns_before_it_starts_if_memory_is_short(monkeypatch):
    monkeypatch.setattr(footprint, "free_memory", lambda: 1000)
    with pytest.warns(RuntimeWarning, match="may run out of memory.* 110 parameters on 4 ranks"):
        assert mplearn.compare(nn.Linear(10, 10), lambda full: full, randn(2, 10), [4])


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_peak_is_under_twelve_times_the_model():
    command = [sys.executable, ROOT / "benchmarks/compare_memory.py", "tp-failing:4"]
    words = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert float(words[words.index("times") - 1]) < 12
