"""The choices that depend on GPUs, with the GPUs pretended."""

import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import mplearn
from mplearn.launch import backends, doctor
from mplearn.tracing import watchdog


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


@pytest.mark.parametrize("nvml_only", [False, True])
def test_gpus_on_which_cuda_cannot_start(two_gpus, monkeypatch, nvml_only):
    variable, cause = "PYTORCH_NVML_BASED_CUDA_CHECK", "The driver is too old (found version 11040)"

    def init():
        raise RuntimeError(f"{cause}. Please update your GPU driver.")

    monkeypatch.setattr(os, "environ", {variable: "1"} if nvml_only else {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: variable in os.environ)
    monkeypatch.setattr(torch.cuda, "init", init)
    backend, remark = backends.choose_backend("auto", 2)
    assert backend == "gloo" and remark.endswith(f"2 GPUs, but CUDA cannot start ({cause})")
    with pytest.raises(mplearn.UsageError, match=r"too old.*gloo or sim\.$"):
        backends.choose_backend("nccl", 3)
    (check,) = doctor._gpus()
    assert check.status == "broken" and cause in check.detail and "P2P" not in check.detail
    assert (variable in os.environ) == nvml_only


def test_the_time_limits_wait_for_cudas_start_up(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(watchdog, "time", clock)
    for limits in (watchdog.Timeouts(timeout=20), watchdog.Timeouts(stall=20)):
        now = 0
        starts, never_starts = (watchdog.Watchdog(limits, start_up=120) for _ in range(2))
        now = 50
        starts.note_started()
        for now in (69, 71, 139, 141):
            assert (starts.has_expired(), never_starts.has_expired()) == (now > 70, now > 140)


def test_a_mesh_has_the_timeout_of_its_script(tmp_path):
    (tmp_path / "mesh.py").write_text(
        "import torch, mplearn\n"
        "with mplearn.process_group(timeout=77) as cpu:\n"
        "    mesh = torch.distributed.init_device_mesh('cpu', (2, 1))\n"
        "    assert mesh.get_group(1)._get_backend(cpu).options._timeout.seconds == 77\n"
    )
    mplearn.run_script(tmp_path / "mesh.py", 2, backend="gloo", gpus=False)
