"""Will it fit: what counts on simulated GPUs, and the verdict."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import mplearn
from mplearn.performance.fitting import describe_fit
from mplearn.performance.hardware import H100

LLAMA = Path(__file__).parents[2] / "benchmarks/fitting_llama.py"
SMALL = "--layers 2 --hidden 160 --heads 4 --mlp 256 --vocabulary 512 --tokens 112 --steps 3"
FULL = pytest.mark.full


def measured(fn, ranks=1, args=(), **options):
    return mplearn.run(fn, ranks, args, gpus=True, measure=True, **options)


def mlp_step(device, casts):
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to(device)
    with torch.autocast("cuda", torch.bfloat16, enabled=casts):
        y = model(torch.zeros(512, 64, device=device))
    y.sum().backward()
    return y.dtype


@pytest.mark.parametrize("casts", [False, True])
def test_meta_is_counted_as_a_gpu_is_under_autocast(casts):
    on_gpu, on_meta = (measured(mlp_step, args=(device, casts)) for device in ("cuda", "meta"))
    assert on_meta.results == on_gpu.results == [torch.bfloat16 if casts else torch.float32]
    assert on_meta.usage[0].peak_bytes == on_gpu.usage[0].peak_bytes


def test_only_what_is_on_the_gpu_counts():
    def step(device):
        data, plan = torch.zeros(250_000), nn.Linear(1000, 1000, device="meta")
        return data[:10].to(device).sum().item(), plan.in_features

    assert measured(step, args=("cuda",)).usage[0].peak_bytes == 44
    assert measured(step, args=("cpu",)).usage[0].peak_bytes > 10**6  # it uses no GPU at all


def test_a_rank_with_two_gpus_is_judged_by_the_fuller():
    def held():
        both = torch.empty(700, dtype=torch.uint8, device=0), torch.empty(200, device=1)
        return len(both)

    gpu = dataclasses.replace(H100, memory_bytes=1000)
    done = mplearn.run(held, 1, gpus=2, hardware=gpu)
    assert (done.usage[0].peak_bytes, done.usage[0].peak.total, done.hazards) == (1500, 800, [])


def wrapped_step(kind, device):
    from torch.distributed.fsdp import fully_shard

    model = nn.Linear(256, 256, device=device)
    model = fully_shard(model) if kind == "fsdp2" else nn.parallel.DistributedDataParallel(model)
    for _ in range(2):
        model(torch.zeros(8, 256, device=device)).sum().backward()


@pytest.mark.parametrize("kind", ["ddp", pytest.param("fsdp2", marks=FULL)])
def test_torchs_wrappers_run_on_meta_and_under_fake_mode(kind):
    def under_fake_mode():
        with torch._subclasses.FakeTensorMode():
            wrapped_step(kind, "cuda")

    real = measured(wrapped_step, 2, (kind, "cuda")).usage[0]
    fake = measured(under_fake_mode, 2).usage[0]
    meta = measured(wrapped_step, 2, (kind, "meta")).usage[0]
    assert fake.peak_bytes == real.peak_bytes and not fake.has_values
    assert meta.peak_bytes == pytest.approx(real.peak_bytes, rel=0.01)
    assert real.flops == fake.flops == meta.flops


@FULL
def test_a_forgotten_to_empty_is_still_an_error():
    def step():
        from torch.distributed.fsdp import fully_shard

        fully_shard(nn.Linear(8, 8, device="meta"))(torch.zeros(2, 8, device="cuda"))

    with pytest.raises(mplearn.RankError, match="should be materialized"):
        measured(step, 2)


@FULL
def test_there_is_no_verdict_against_shards_that_fsdp_offloads():
    def step(offloads):
        from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

        policy = CPUOffloadPolicy() if offloads else OffloadPolicy()
        fully_shard(nn.Linear(64, 64), offload_policy=policy)(torch.zeros(2, 64, device="cuda"))

    gpu = dataclasses.replace(H100, memory_bytes=1000)
    plain, offloaded = (measured(step, 2, (each,), hardware=gpu) for each in (False, True))
    assert [hazard.kind for hazard in plain.hazards] == ["out_of_memory"] and not offloaded.hazards
    assert "cannot tell" in describe_fit(offloaded.usage, gpu)


def test_the_gpu_reports_the_hardwares_memory():
    def ask():
        held = torch.empty(10**9, device="cuda")
        return (
            torch.cuda.get_device_properties(0).total_memory,
            *torch.cuda.mem_get_info(),
            len(held),
        )

    ((total, free, also_total, _),) = measured(ask, hardware="t4", values=False).results
    assert total == also_total == 16 * 10**9 and free == pytest.approx(12e9, rel=0.001)


def test_a_t4_stores_the_scores_in_bfloat16():
    def attend(dtype):
        q = torch.randn(1, 8, 1024, 16, device="cuda", dtype=dtype, requires_grad=True)
        F.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward()

    def saved(hardware, dtype):
        return measured(attend, args=(dtype,), hardware=hardware, values=False).usage[0].saved_bytes

    scores = 8 * 1024 * 1024 * 2
    assert saved("t4", torch.bfloat16) >= scores
    assert saved("t4", torch.float16) == saved("h100", torch.bfloat16) < scores / 10


def test_the_peak_is_divided_into_its_parts():
    def train():
        model = nn.parallel.DistributedDataParallel(nn.Linear(4096, 4096, bias=False).cuda())
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(torch.ones(1, 4096, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    gpu = dataclasses.replace(H100, memory_bytes=4e8)
    done = measured(train, 2, hardware=gpu, values=False)
    peak, weights = done.usage[1].peak, 4096 * 4096 * 4
    assert {part: round(size / weights, 2) for part, size in peak.parts.items()} == {
        "parameters": 1,
        "gradients": 1,
        "optimizer state": 2,
        "activations": 0,
        "communication buffers": 1,
        "temporaries": 1,  # as on a GPU, where `foreach` is the default
    }
    assert peak.total == done.usage[1].peak_bytes and peak.location.source == "optimizer.step()"
    (hazard,) = done.hazards
    assert (hazard.kind, hazard.ranks) == ("out_of_memory", (0, 1)) and "FSDP" in hazard.fix
    assert "does not fit" in describe_fit(done.usage, gpu)
    assert "this fits" in describe_fit(done.usage, H100)


@pytest.mark.parametrize(
    "flags",
    [
        "--checkpointing --layers 1",
        pytest.param("--build-on cuda --float16 --fused", marks=FULL),
        pytest.param("--build-on meta", marks=FULL),
        pytest.param("--fsdp --checkpointing", marks=FULL),
        pytest.param("--fsdp --build-on meta --fused", marks=FULL),
        pytest.param("--fsdp --build-on cuda", marks=FULL),
    ],
)
def test_a_script_has_the_same_usage_without_values(flags, capsys):
    real, hollow = (
        mplearn.run_script(LLAMA, 2, f"{SMALL} {flags}".split(), hardware="h100", values=values)
        for values in (None, False)
    )
    printed = [line.rpartition(" ")[2] for line in capsys.readouterr().out.splitlines()]
    assert [6 < float(loss) < 7 for loss in printed[:3]] == [True] * 3 and printed[3:] == ["?"] * 2
    assert real.hazards == hollow.hazards == []
    for with_values, without in zip(real.usage, hollow.usage):
        assert with_values.has_values and not without.has_values
        assert without.peak == with_values.peak and without.saved_bytes == with_values.saved_bytes


def tracked_training(kind, device):
    """On a CPU it returns the peak that torch's own tracker finds."""
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
    from torch.distributed._tools.mem_tracker import MemTracker
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    layers = [
        nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(4)
    ]
    model = nn.Sequential(*layers).to(device)
    if kind == "fsdp2":
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for module in (*layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    x = torch.randn(1024, 256, device=device)

    def train(after_step):
        trained = nn.parallel.DistributedDataParallel(model) if kind == "ddp" else model
        for _ in range(2):
            with torch.autocast(device, torch.bfloat16):
                loss = trained(x).float().square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step()

    if device == "cuda":
        return train(lambda: None)
    if kind == "fsdp2":
        tracker = FSDPMemTracker(model, optimizer)
        tracker.track_inputs((x,))
    else:
        tracker = MemTracker()
        tracker.track_external(model, optimizer, x)
    with tracker:
        train(tracker.reset_mod_stats)
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


@FULL
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_torchs_own_tracker_finds_the_same_peak(kind):
    torchs = mplearn.run(tracked_training, 2, (kind, "cpu"), backend="gloo", timeout=300).results[0]
    ours = measured(tracked_training, 2, (kind, "cuda"), values=False).usage[0].peak_bytes
    assert ours == torchs - 16 * 4  # AdamW's 16 step counts are on the host


@FULL
def test_the_command_fails_under_strict_if_it_does_not_fit(cli, tmp_path):
    gpu = tmp_path / "small.json"
    gpu.write_text(json.dumps({"like": "h100", "memory_bytes": 1e7}))

    def run(*flags):
        return cli("run", "--no-values", "--strict", *flags, LLAMA, *SMALL.split())

    failed = run("--hardware", gpu)
    assert failed.returncode == 1 and "Kind: out_of_memory" in failed.stderr
    assert "Predicted: this does not fit" in failed.stderr and "optimizer state" in failed.stderr
    assert run("--hardware", gpu, "--ignore", "out_of_memory").returncode == 0
    assert run("--hardware", "h100").returncode == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"values": False}, "--measure"),
        ({"values": False, "measure": True, "gpus": False}, "gpus=True"),
        ({"values": "no"}, "values must be"),
        ({"steps": -1}, "steps must be"),
        ({"hardware": "b200"}, "hardware must be"),
    ],
)
def test_bad_arguments_are_refused(options, words):
    with pytest.raises(mplearn.UsageError, match=words):
        mplearn.run_script(LLAMA, 2, **options)
