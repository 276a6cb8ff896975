"""The choices that depend on GPUs, with the GPUs pretended."""

import os

import pytest
import torch
import torch.distributed as dist

import mplearn
from mplearn.launch import backends


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


def test_auto_needs_a_gpu_for_each_rank(two_gpus):
    assert backends.choose_backend("auto", 2) == ("nccl", "using NCCL on 2 GPUs")
    assert backends.choose_backend("auto", 3)[0] == "gloo"


def test_sharing_gpus_is_explicit_and_labelled(two_gpus):
    with pytest.raises(mplearn.UsageError, match="share_gpu=True"):
        backends.choose_backend("nccl", 3)
    backend, remark = backends.choose_backend("nccl", 3, share_gpu=True)
    assert backend == "nccl" and "correctness only" in remark


@pytest.mark.parametrize(("ranks", "gpu", "own_host"), [(2, 1, False), (4, 1, True)])
def test_nccl_sets_the_device_before_the_group(two_gpus, monkeypatch, ranks, gpu, own_host):
    steps = []
    monkeypatch.setattr(os, "environ", dict.fromkeys(["RANK", "LOCAL_RANK"], str(ranks - 1)))
    monkeypatch.setattr(torch.cuda, "set_device", steps.append)
    monkeypatch.setattr(dist, "init_process_group", lambda *args, **options: steps.append(options))
    backends.start_group("nccl", ranks - 1, ranks)
    assert steps == [torch.device("cuda", gpu), {"device_id": torch.device("cuda", gpu)}]
    assert ("NCCL_HOSTID" in os.environ) == (os.environ.get("NCCL_NET") == "Socket") == own_host
    assert os.environ["LOCAL_RANK"] == str(gpu)
