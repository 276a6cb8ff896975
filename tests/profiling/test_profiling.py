"""A profile's counts follow the formulas, and a sweep survives what goes wrong in it."""

import pytest
import torch

import mplearn
from mplearn.launch import capacity
from mplearn.performance import Hardware, Link
from mplearn.performance.hardware import A100
from mplearn.profiling import predicting, profile, stopwatch
from mplearn.profiling.sweeps import Point
from mplearn.profiling.workloads import Workload

V, H, L, B, S = 101, 24, 2, 3, 5
SIZES = {"vocab": V, "hidden": H, "heads": 6, "layers": L, "batch": B, "seq": S, "dtype": "float32"}
QUICK = {**SIZES, "backend": "gloo", "warmup": 1, "repeats": 2}


@pytest.fixture
def workers(monkeypatch):
    """Every process that a profile starts."""
    started = []

    class Noted(stopwatch.Child):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            started.append(self)

    monkeypatch.setattr(stopwatch, "Child", Noted)
    return started


def test_parameters_and_bytes_follow_the_formulas():
    rows = {row.part: row for row in profile(ranks=3, **SIZES).rows}
    mlp, attention, norm = 8 * H * H + 5 * H, 4 * H * H + 4 * H, 2 * H
    layer, mlp_share, attention_share = (
        mlp + attention + 2 * norm,
        (mlp - H) // 3,
        (attention - H) // 3,
    )
    layer_share, rows_held = mlp_share + attention_share + 2 * H + 2 * norm, -(-V // 3)
    expected = {  # whole, a rank's, and the elements all-reduced for each token in each direction
        "embedding": ((V + S) * H, (rows_held + S) * H, H, 0),
        "mlp": (mlp, mlp_share + H, H, H),
        "attention": (attention, attention_share + H, H, H),
        "layer": (layer, layer_share, 2 * H, 2 * H),
        "gpt": (
            (V + S) * H + L * layer + norm,
            (rows_held + S) * H + L * layer_share + norm,
            (2 * L + 1) * H + 3,
            (2 * L + 1) * H,
        ),
    }
    ring = 2 * 2 / 3 * B * S * 4
    for part, (whole, share, forward, backward) in expected.items():
        row = rows[part]
        assert (row.parameters, row.parameters_per_rank) == (whole, share)
        assert row.forward_sent_bytes == pytest.approx(ring * forward)
        assert row.backward_sent_bytes == pytest.approx(ring * backward)
        assert (row.time_source, row.memory_source) == ("predicted", "counted")


def test_a_prediction_at_gpt3s_width_is_its_arithmetic_and_its_shards():
    free = Link(bandwidth=1e30, latency=0)
    figures = {"memory_bytes": 2e9, "memory_bandwidth": 1e30, "kernel_latency": 0}
    gpu = Hardware(name="ideal", matmul_flops=1e14, within_node=free, between_nodes=free, **figures)
    result = profile("mlp", ranks=[1, 12], hidden=12288, batch=1, seq=2, hardware=gpu)
    for row in result.rows:
        seconds = 16 * 2 * 12288**2 / row.ranks / 1e14
        assert (row.forward_seconds, row.backward_seconds) == pytest.approx((seconds, 2 * seconds))
        assert row.peak_bytes == pytest.approx(2 * 2 * row.parameters_per_rank, rel=0.01)
    over, nodes = result.notes
    assert over.endswith("of one ideal: mlp ranks=1.") and "12 ranks lie on 2 nodes" in nodes


@pytest.mark.full
@pytest.mark.parametrize(
    ("vocab", "hidden", "seq"),
    [(11, 8, 64), (11, 64, 2), (4001, 64, 16)],
    ids=["activations", "gradients", "logits"],
)
def test_a_deep_gpt_extended_from_two_layers_equals_its_full_run(vocab, hidden, seq):
    point = Point("gpt", 2, vocab, hidden, 2, 5, 1, seq, "float32")
    row, full = predicting.simulate(point, A100, 60), predicting.figures_of(point, A100, 60)
    run = mplearn.run(predicting._step, 2, (point, A100), measure=True)
    assert row.peak_bytes == max(usage.peak_bytes for usage in run.usage)
    for name in full.keys() - {"early_peak", "late_peak"}:
        assert getattr(row, name) == pytest.approx(full[name], rel=1e-9)


def test_an_interrupt_before_any_row_is_still_reported():
    def interrupt(line):
        raise KeyboardInterrupt

    assert repr(profile(progress=interrupt)).endswith("Interrupted, with 0 rows done.")


def test_a_workload_trains_every_parameter_on_the_ranks_device():
    def steps():
        for part, vocab in ("gpt", V), ("layer", None):
            work = Workload(Point(part, 2, vocab, H, 6, 1, B, S, "float32"), mplearn.device())
            work.backward(output := work.forward())
            assert all(p.grad.isfinite().all() and p.grad.any() for p in work.module.parameters())
            work.forget_gradients()
            assert all(p.grad is None for p in work.module.parameters())
        return output.isfinite().all().item()

    run = mplearn.run(steps, 2, gpus=True)
    assert (run.results, run.hazards) == ([True, True], [])


def test_what_cannot_be_split_is_skipped_and_unused_sizes_repeat_nothing():
    result = profile(["mlp", "attention"], ranks=4, hidden=24, heads=[4, 6, 5], vocab=[7, 9], seq=2)
    assert [(row.part, row.heads) for row in result.rows] == [("mlp", None), ("attention", 4)]
    assert [point.heads for point in result.skipped] == [6, 5]
    assert "Skipped attention heads=6: 6 heads cannot be split" in repr(result)
    assert result.notes == ["Ignored vocab: no part here has that size."]


def test_the_slowest_rank_of_each_step_and_then_the_median():
    assert stopwatch.slowest_median([[1, 5, 1], [4, 1, 90]]) == 5


def test_each_phase_is_timed_after_a_barrier_and_warm_up_is_left_out(monkeypatch):
    log = []

    class Work:
        def __getattr__(self, name):
            return lambda *_: log.append(name)

    monkeypatch.setattr(stopwatch.dist, "barrier", lambda: log.append("barrier"))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: log.append("sync"))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: log.append("reset"))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 7)
    laps = stopwatch.time_steps(Work(), torch.device("cuda"), warmup=1, repeats=2)
    forward, backward = (["barrier", "sync", phase, "sync"] for phase in ("forward", "backward"))
    step = [*forward, *backward, "forget_gradients"]
    assert log == [*step, "reset", *step, *step]
    assert (len(laps.forward), len(laps.backward), laps.peak_bytes) == (2, 2, 7)


def test_gloo_measures_with_one_launch_for_each_rank_count(workers):
    result = profile(["layer", "gpt"], ranks=[1, 3], **QUICK)
    assert [(row.part, row.ranks) for row in result.rows] == [
        (part, ranks) for part in ("layer", "gpt") for ranks in (1, 3)
    ]
    assert len(workers) == 1 + 3 and all(worker.channel.closed for worker in workers)
    for row in result.rows:
        assert row.forward_seconds > 0 and row.backward_seconds > 0
        assert (row.time_source, row.memory_source, row.hardware) == ("measured", "counted", "CPU")
    assert "predicted" not in (repr(result) + result.to_csv()).lower()


@pytest.mark.gpu
def test_nccl_reads_the_allocator():
    (row,) = profile("gpt", ranks=1, **{**QUICK, "backend": "nccl"}).rows
    assert row.memory_source == "allocator" and row.peak_bytes > 2 * 4 * row.parameters


def test_a_dead_worker_fails_one_point_and_the_rest_get_new_ranks(workers):
    def kill_one(line):
        if "timing attention" in line:
            workers[1].family.kill()
            assert workers[1].channel.poll(30)  # its end has closed

    result = profile(["mlp", "attention", "layer"], ranks=2, progress=kill_one, **QUICK)
    assert [row.part for row in result.rows] == ["mlp", "layer"] and len(workers) == 4
    assert "Failed attention: Rank 1's process" in repr(result)


def test_a_workers_error_and_a_timeout_are_named():
    unsplittable = Point("attention", 2, None, 6, 3, None, 1, 2, "float32")
    watch = stopwatch.Stopwatch("gloo", 0, 1, 60)
    with pytest.raises(mplearn.RankError, match="ValueError: 3 heads"), watch.launch(2) as time:
        time(unsplittable)
    endless = stopwatch.Stopwatch("gloo", 10**9, 1, 0.05)
    with pytest.raises(mplearn.RankError, match="Raise timeout"), endless.launch(1) as time:
        time(unsplittable)


@pytest.mark.parametrize(("backend", "doing"), [("sim", "predicting"), ("gloo", "timing")])
def test_an_interrupt_keeps_the_rows_so_far(backend, doing, workers):
    def interrupt(line):
        if f"{doing} layer" in line:
            raise KeyboardInterrupt

    result = profile(["mlp", "layer"], ranks=2, progress=interrupt, **{**QUICK, "backend": backend})
    assert result.interrupted and [row.part for row in result.rows] == ["mlp"]
    assert all(worker.channel.closed for worker in workers)


@pytest.mark.parametrize("large", [{"hidden": 12288}, {"batch": 4096, "seq": 1024}])
def test_what_would_not_fit_is_refused_before_any_launch(large, workers, monkeypatch):
    monkeypatch.setattr(capacity, "free_memory", lambda: 10**9)
    with pytest.raises(mplearn.UsageError, match=r"this machine has 1,000\.0 MB.*backend sim"):
        profile("mlp", ranks=[1, 2], **{**QUICK, **large})
    assert workers == []


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "none").write_text("max\n")
    (tmp_path / "limit").write_text("12345\n")
    monkeypatch.setattr(capacity, "_CONTAINER_LIMITS", [tmp_path / "none", tmp_path / "limit"])
    assert capacity.free_memory() == 12345


def test_a_t4_stores_the_scores_in_bfloat16():
    sizes = {"ranks": 2, "batch": 1, "seq": 2048, "hidden": 64, "heads": 4}
    result = profile("attention", dtype=["bfloat16", "float16"], hardware="t4", **sizes)
    (on_a100,) = profile("attention", dtype="bfloat16", **sizes).rows
    unfused, fused = (row.peak_bytes for row in result.rows)
    assert fused == on_a100.peak_bytes < 2 * 2048**2 < unfused / 4
    assert "no fused attention in bfloat16" in result.notes[0]
