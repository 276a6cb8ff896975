"""Reading torch.profiler's files: real ones from gloo, and made-up ones in a GPU's format."""

import json

import pytest

import mplearn
from mplearn.performance.profiler_files import read_step
from tests.support import ROOT

SCRIPT = ROOT / "notebooks/scripts/14_profile_step.py"


def event(category, name, start, length, tid=1, **args):
    return {"cat": category, "name": name, "ts": start, "dur": length, "tid": tid, "args": args}


def write(path, events, base=0):
    path.write_text(
        json.dumps({"baseTimeNanoseconds": base, "traceEvents": [{"ph": "M"}, *events]})
    )
    return path


def in_microseconds(spans):
    return [(s.kind, round(1e6 * s.start), round(1e6 * s.end), s.phase) for s in spans]


def test_a_kernel_has_the_phase_of_its_launch_and_uncovered_calls_are_waits(tmp_path):
    events = [
        event("user_annotation", "step", 0, 500),  # a slower one
        event("user_annotation", "step", 1000, 100),
        event("gpu_user_annotation", "step", 1005, 90),
        event("cpu_op", "aten::mm", 1000, 3),
        event("cuda_runtime", "cudaLaunchKernel", 1001, 1, correlation=1),
        event("user_annotation", "backward", 1004, 10),
        event("cuda_driver", "cuLaunchKernel", 1006, 1, tid=2, correlation=2),
        event("kernel", "gemm", 1005, 25, correlation=1),
        event("kernel", "gemm", 1040, 20, correlation=2),
        event("kernel", "ncclDevKernel_AllReduce", 1035, 55, correlation=3),
    ]
    step = read_step([write(tmp_path / "0", events), write(tmp_path / "1", events, base=7000)])
    assert step.on_gpus
    assert in_microseconds(step.spans[0]) == [
        ("compute", 5, 30, "forward"),
        ("communication", 35, 90, "backward"),
        ("waiting", 35, 40, "backward"),
        ("compute", 40, 60, "backward"),
        ("waiting", 60, 90, "backward"),
    ]
    assert in_microseconds(step.spans[1])[0] == ("compute", 12, 37, "forward")


def test_the_lessons_script_keeps_old_traces(tmp_path, capsys):
    (tmp_path / "serial_0.json").write_text("mine")
    with pytest.raises(mplearn.RankError, match="SystemExit: 2"):
        mplearn.run_script(SCRIPT, 1, ["--traces", tmp_path])
    assert "holds traces already" in capsys.readouterr().err
    assert (tmp_path / "serial_0.json").read_text() == "mine"


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_the_lessons_script_records_real_ranks(tmp_path, backend, nccl):
    options = nccl(2) if backend == "nccl" else {"backend": backend}
    mplearn.run_script(SCRIPT, 2, ["--traces", tmp_path, "--width", 32], **options)
    for case, calls in ("serial", 1), ("overlapped", 4):
        step = read_step([tmp_path / f"{case}_{rank}.json" for rank in range(2)])
        assert step.on_gpus == (backend == "nccl")
        for spans in step.spans:
            assert sum(span.kind == "communication" for span in spans) == calls
            assert {s.phase for s in spans if s.kind == "compute"} == {"forward", "backward"}


@pytest.mark.parametrize(
    ("text", "phrase"),
    [(None, "Cannot read"), ("[1", "not a file from"), ('{"traceEvents": []}', "needs a step")],
)
def test_other_files_are_refused(tmp_path, text, phrase):
    if text:
        (tmp_path / "trace").write_text(text)
    with pytest.raises(mplearn.UsageError, match=phrase):
        read_step([tmp_path / "trace"])
