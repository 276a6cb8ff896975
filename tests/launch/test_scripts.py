"""Anyone's torchrun script, unmodified, under `run_script` and `mplearn run`."""

import gzip
import json
import textwrap

import pytest
import torch

import mplearn
from mplearn.launch import execution
from mplearn.torch_internals import versions
from tests.launch.clocks import a_rank_is_here, run_out_when
from tests.support import ROOT, one_line

HEAD = "import os, sys, time, torch, torch.distributed as dist\n"
GLOO = HEAD + "dist.init_process_group('gloo'); rank = dist.get_rank()\n"


@pytest.fixture
def write(tmp_path):
    def write(source, head=GLOO, name="train.py"):
        (tmp_path / name).write_text(head + textwrap.dedent(source))
        return tmp_path / name

    return write


def printed(capsys):
    return sorted(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize("backend", ["sim", "gloo"])
def test_arguments_nodes_and_a_module_that_keeps_a_group(write, backend, capsys):
    state = """
        GROUP = None
        def start():
            global GROUP
            GROUP, _ = dist.new_subgroups(2)
    """
    write(state, HEAD, "state.py")
    script = """
        import argparse, atexit, signal, state
        parser = argparse.ArgumentParser()
        parser.add_argument("-n", type=int)
        signal.signal(signal.SIGTERM, print)
        if __name__ == "__main__":
            state.start()
            x = torch.tensor([parser.parse_args().n * rank])
            dist.all_reduce(x, group=state.GROUP)
            print(os.environ["LOCAL_RANK"], x.item(), os.path.basename(__file__))
            dist.destroy_process_group()
            dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=4)
            dist.barrier()
            sys.exit(0)
    """
    run = mplearn.run_script(write(script), 4, ["-n", 10], backend, nodes=2)
    assert printed(capsys) == [f"[rank {r}] {r % 2} {[10, 50][r // 2]} train.py" for r in range(4)]
    assert run.hazards == []


NCCL_SCRIPT = """
    local = int(os.environ["LOCAL_RANK"])
    assert torch.cuda.is_available() and torch.cuda.device_count() > local
    torch.cuda.set_device(local)
    dist.init_process_group("nccl", device_id=torch.device("cuda", local))
    model = torch.compile(torch.nn.Linear(2, 1).cuda())
    model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[local], output_device=local)
    model(torch.full([2], float(dist.get_rank()))).backward()
    dist.barrier(device_ids=[local])
    torch.cuda.synchronize()
    gradient = next(model.parameters()).grad
    print(dist.get_backend(), gradient.device, gradient.tolist())
    dist.destroy_process_group()
"""


def test_a_script_for_nccl_runs_without_a_gpu(write, capsys):
    assert mplearn.run_script(write(NCCL_SCRIPT, HEAD), 4, nodes=2).hazards == []
    assert printed(capsys) == [f"[rank {r}] nccl cuda:{r % 2} [[1.5, 1.5]]" for r in range(4)]


@pytest.mark.gpu
def test_that_script_prints_the_same_on_a_real_gpu(write, capsys, nccl):
    mplearn.run_script(write(NCCL_SCRIPT.replace("torch.compile", ""), HEAD), 1, **nccl(1))
    assert "[rank 0] nccl cuda:0 [[0.0, 0.0]]" in printed(capsys)


@pytest.mark.full
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/scripts/*.py")), ids=lambda p: p.stem)
def test_every_lesson_script_passes_the_device_check(path, capsys, request):
    short = [f"{flag}=2" for flag in ("--steps", "--epochs") if f'"{flag}"' in path.read_text()]
    flags = [] if request.config.getoption("--full") else short
    assert mplearn.run_script(path, 2, flags).hazards == []
    assert "2 ranks, simulated" in capsys.readouterr().out


def test_a_forgotten_set_device(write):
    script = write("dist.init_process_group('nccl')\ndist.all_reduce(torch.ones(1).cuda())", HEAD)
    (hazard,) = mplearn.run_script(script, 2).hazards
    assert "so does rank 0" in one_line(hazard) and "train.py:3" in str(hazard)
    assert mplearn.run_script(script, 2, nodes=2).hazards == []


def test_local_rank_as_the_rank_shows_on_two_nodes(write):
    source = "dist.init_process_group('nccl', rank=int(os.environ['LOCAL_RANK']), world_size=4)"
    assert mplearn.run_script(write(source, HEAD), 4).hazards == []
    with pytest.raises(mplearn.MismatchError, match="LOCAL_RANK") as failure:
        mplearn.run_script(write(source, HEAD), 4, nodes=2)
    assert failure.value.cause == "duplicate_rank"
    with pytest.raises(mplearn.MismatchError, match="-n 4") as failure:
        mplearn.run_script(write(source, HEAD), 2)
    assert failure.value.cause == "wrong_world_size"


def test_a_rank_that_never_joins(write):
    script = write("if os.environ['RANK'] == '0': dist.init_process_group()", HEAD)
    with pytest.raises(mplearn.DeadlockError, match="in init_process_group"):
        mplearn.run_script(script, 2)


def test_a_real_rank_ends_as_python_would(write, tmp_path, capsys):
    script = """
        import atexit, gzip
        atexit.register(print, "bye")
        packed = gzip.open(sys.argv[1] + ".gz", "wt")
        torch.unclosed = open(sys.argv[1], "w")
        packed.write("kept"), torch.unclosed.write("kept")
    """
    mplearn.run_script(write(script), 1, [tmp_path / "log"], "gloo")
    assert printed(capsys) == ["[rank 0] bye"]
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"kept"
    assert (tmp_path / "log").read_text() == "kept"


def test_polling_for_another_ranks_file_and_loading_data_in_workers(write, tmp_path, capsys):
    script = """
        import atexit
        atexit.register(print, "bye")
        if rank == 1:
            open(sys.argv[1], "w").close()
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.01)
        loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
        print(sum(batch.cuda() for batch in loader).item())
    """
    assert mplearn.run_script(write(script), 2, [tmp_path / "flag"]).hazards == []
    assert printed(capsys) == [f"[rank {r}] {text}" for r in (0, 1) for text in ("6", "bye")]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("sys.exit(3 * rank)", "SystemExit: 3"),
        ("os._exit(3 * rank)", "SystemExit: 3"),
        ("while rank: pass  # here", "no rank communicated"),
    ],
)
def test_a_script_that_exits_or_stalls(write, source, words, monkeypatch):
    run_out_when(a_rank_is_here, monkeypatch)
    with pytest.raises(mplearn.RankError, match=words) as failure:
        mplearn.run_script(write(source), 2)
    assert failure.value.rank == 1 and "train.py:3" in str(failure.value)


def test_the_command(write, cli):
    script = write("print(sys.argv[1:])\ndist.barrier(async_op=True)")
    done = cli("run", "-n", "1", script, "--strict", "-n", "5")
    assert (done.returncode, done.stdout) == (0, "[rank 0] ['--strict', '-n', '5']\n")
    assert "never waited on" in done.stderr
    assert cli("run", "--strict", script).returncode == 1
    done = cli("run", "-n", "64", write("dist.recv(torch.ones(1), (rank + 1) % 64)"))
    assert (done.returncode, done.stderr.split(":")[0]) == (1, "DeadlockError")
    assert "train.py:3" in done.stderr and len(done.stderr.splitlines()) < 24


def test_the_command_measures_and_predicts(write, cli, tmp_path):
    script = write("x = torch.ones(10, 10)\ndist.all_reduce(x @ x)")
    done = cli("run", "--hardware", "h100", "--perfetto", "out.json", script)
    assert done.returncode == 0 and "predicted" in done.stderr.lower() and "H100" in done.stderr
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    assert any("all_reduce" in event["name"] for event in events)


def test_breakpoint_stops_one_rank_and_the_clock(write, cli):
    script = write(
        "secret = 40 + rank\nif rank == 1:\n    breakpoint()\ndist.barrier()\nprint(secret)"
    )
    an_hour_later = "!time.monotonic = lambda now=time.monotonic: now() + 3600; time.sleep(0.3)"
    commands = f"p secret\n!secret = 7\n{an_hour_later}\ncontinue\n"
    done = cli("run", "--timeout", "100", script, input=commands)
    assert done.returncode == 0 and "(rank 1) 41" in done.stdout
    assert "[rank 0] 40\n[rank 1] 7\n" in done.stdout


def test_an_untested_torch_gets_a_self_check(monkeypatch):
    monkeypatch.setattr(versions, "TESTED", ("1.0",))
    execution._simulators_problem.cache_clear()
    assert mplearn.run(lambda: 1, 1).results == [1]
    execution._simulators_problem.cache_clear()
    with monkeypatch.context() as broken:
        broken.delattr(torch.distributed.distributed_c10d, "rendezvous")
        broken.delattr(torch.distributed.distributed_c10d, "_World")
        with pytest.raises(mplearn.Error, match=r'self-check on torch.*backend="gloo"'):
            mplearn.run(lambda: 1, 1)
    assert mplearn.run(lambda: 1, 1, backend="gloo").results == [1]
    execution._simulators_problem.cache_clear()
