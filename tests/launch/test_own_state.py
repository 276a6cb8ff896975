"""A rank never sees another rank's state in silence."""

import logging
import os
import sys
import textwrap
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import torch.distributed as dist

import mplearn
from mplearn.launch import running
from mplearn.launch.survey import Survey
from tests.support import one_line

# What frameworks do: a singleton, a lock that is held across a collective, and a patched torch.
FRAMEWORK = """
    import os, threading, torch, torch.distributed as dist

    LOCAL_RANK = int(os.environ.get("LOCAL_RANK", -1))

    class State:
        shared, lock = {}, threading.Lock()

        def __init__(self):
            with self.lock:
                if not dist.is_initialized():
                    dist.init_process_group("nccl")
            self.shared.setdefault("rank", dist.get_rank())
            torch.owner = dist.get_rank()

    class Model:
        def rank(self):
            return State().shared["rank"]

    class Layer(torch.nn.Module):
        def forward(self):
            return State().shared["rank"]
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files in the working folder. The package `framework` is installed."""

    def write(source, name="train.py"):
        path = tmp_path / "work" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    monkeypatch.syspath_prepend(write(FRAMEWORK, "../site-packages/framework.py").parent.resolve())
    monkeypatch.chdir(tmp_path / "work")
    yield write
    for name in ("framework", "settings"):
        sys.modules.pop(name, None)


def printed(capsys):
    return sorted(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import os, json, numpy, torch.nn as nn, mplearn, plain", None),
        ("import torch; torch.backends.cudnn.benchmark = True", None),
        ("try: import absent\nexcept ImportError: pass", None),
        ("from plain import config; config.steps = 3", None),
        ("import framework", "uses the package framework"),
        ("def later():\n from framework import State", "uses the package framework"),
        ("from code_base import trainer", "uses the package framework"),
        ("import torch.distributed as dist; dist.barrier = print", "replaces dist.barrier"),
        ("from concurrent.futures import ThreadPoolExecutor", "starts threads"),
        ("import importlib; importlib.import_module('x')", "imports modules by name"),
        ("import sys; sys.path.append('..'); import absent", "sys.path"),
        ("import torch; torch.multiprocessing.spawn(print)", "starts its own ranks"),
        ("import torch; torch.library.custom_op('a::b')", "changes torch"),
        (
            "import torch; torch.nn.modules.module.register_module_forward_hook(print)",
            "changes torch",
        ),
        ("import subprocess", "starts processes"),
        ("import numpy; numpy.random.default_rng().spawn(2)", None),
        ("import colorsys", "uses the package framework"),
        ("not python at all", None),
    ],
)
def test_which_scripts_need_a_process_for_each_rank(write, source, reason, monkeypatch):
    write("import argparse\nconfig = argparse.Namespace()", "plain.py")
    write("import framework", "colorsys.py")
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    write("from .parts import engine", "code_base/trainer.py")
    write("import framework", "code_base/parts/engine.py")
    found = Survey.of_script(str(write(source)), False, [os.getcwd()]).reason
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize("backend", ["sim", "gloo"])
def test_each_rank_has_its_own_installed_packages(write, backend, capsys):
    script = """
        import framework, torch, torch.distributed as dist
        torch.cuda.set_device(framework.LOCAL_RANK)
        state = framework.State()
        total = torch.tensor([state.shared["rank"]], device="cuda")
        dist.all_reduce(total)
        print(state.shared["rank"], torch.owner, total.item(), total.device)
        dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)
    """
    run = mplearn.run_script(write(script), 3, backend=backend)
    assert printed(capsys) == [f"[rank {r}] {r} {r} 3 cuda:{r}" for r in range(3)]
    assert [(hazard.kind, hazard.ranks) for hazard in run.hazards] == [("never_waited", (0, 1, 2))]


def test_a_plain_function_stays_in_this_process():
    class Net(torch.nn.Linear):
        pass

    net, data = Net(2, 2), numpy.ones(2)
    run = mplearn.run(lambda: (net, data) and threading.current_thread().name, 2)
    assert run.results == ["rank 0", "rank 1"]


def test_a_function_that_uses_a_package_gets_processes_too(write, capsys):
    import framework

    def helper():
        return framework.Model()

    run = mplearn.run(
        lambda: (helper().rank(), (torch.ones(2, 2) @ torch.ones(2, 2)).sum()), 2, measure=True
    )
    assert [rank for rank, _ in run.results] == [0, 1]
    assert [used.forward_flops for used in run.usage] == [16, 16]
    assert "does not reach the ranks" in capsys.readouterr().err
    given = {"models": [framework.Model()]}
    assert mplearn.run(lambda given: given["models"][0].rank(), 2, args=(given,)).results == [0, 1]


def test_where_ranks_must_share_a_package_the_run_says_so(write, capsys, monkeypatch):
    import framework

    monkeypatch.setattr(torch, "owner", None, raising=False)
    mplearn.run(lambda model: model(), 2, args=(framework.Layer(),))
    notes = capsys.readouterr().err
    assert "framework asks for its rank" in notes and "changed framework.State.shared" in notes
    monkeypatch.setattr(running, "MAX_PROCESSES", 2)
    mplearn.run_script(write("import framework"), 3)
    assert "room for only 2" in capsys.readouterr().err
    with pytest.raises(mplearn.UsageError, match="At most 2 ranks"):
        mplearn.run(print, 3, processes=True)


def test_a_ranks_threads_belong_to_it():
    def in_a_thread():
        total = torch.ones(1, device=mplearn.device())
        time.sleep(0.05 * dist.get_rank())
        dist.all_reduce(total)
        torch.cuda.set_device(0)  # for this thread alone
        return dist.get_rank(), total.item(), str(total.device)

    def program():
        other = dist.new_group()
        with ThreadPoolExecutor(1) as pool:
            pending = pool.submit(in_a_thread)
            dist.barrier(other) if dist.get_rank() else None
            result = pending.result()
        dist.barrier(other) if not dist.get_rank() else None
        assert torch.cuda.current_device() == dist.get_rank()
        return result

    run = mplearn.run(program, 2, gpus=True)
    assert run.results == [(rank, 2, f"cuda:{rank}") for rank in range(2)]


def everyone_receives():
    dist.recv(torch.ones(1), 1 - dist.get_rank())


def differs_in_shape():
    dist.all_reduce(torch.ones(1 + dist.get_rank()))


def sends_a_column():
    dist.all_reduce(torch.ones(2, 2)[:, 0])


def raises_on_every_rank():
    time.sleep(0.02 * (1 - dist.get_rank()))
    raise ValueError(dist.get_rank())


@pytest.mark.parametrize(
    "program", [everyone_receives, differs_in_shape, sends_a_column, raises_on_every_rank]
)
def test_processes_and_threads_fail_in_the_same_words(program):
    errors = []
    for processes in (False, True):
        with pytest.raises(mplearn.Error) as failure:
            mplearn.run(program, 2, processes=processes)
        errors.append((type(failure.value), str(failure.value)))
    assert errors[0] == errors[1]


@pytest.mark.full
@pytest.mark.parametrize("daemon", [False, True])
@pytest.mark.parametrize("backend", ["sim", "gloo"])
def test_a_thread_that_will_communicate_later_is_no_deadlock(backend, daemon):
    def program():
        timer = threading.Timer(2.5, dist.send, (torch.ones(1), 1 - dist.get_rank()))
        timer.daemon = daemon
        timer.start()
        everyone_receives()
        timer.join()

    assert mplearn.run(program, 2, backend=backend).results == [None, None]


@pytest.mark.full
def test_a_deadlock_is_found_beside_an_idle_thread():
    def program():
        threading.Thread(target=threading.Event().wait).start()
        everyone_receives()

    with pytest.raises(mplearn.DeadlockError, match="Wait cycle"):
        mplearn.run(program, 2, timeout=None)


def test_a_process_ends_as_python_would(write, tmp_path):
    script = """
        import multiprocessing, os, pathlib, sys, time
        def save():
            time.sleep(0.2)
            pathlib.Path(sys.argv[1]).touch()
        if os.environ["RANK"] == "0":
            os._exit(0)
        multiprocessing.get_context("fork").Process(target=save).start()
    """
    mplearn.run_script(write(script), 2, [tmp_path / "saved"])
    assert (tmp_path / "saved").exists()


@pytest.mark.full
@pytest.mark.parametrize("processes", [False, True])
def test_slow_imports_are_no_stall(write, processes):
    for number in range(30):
        write("import time; time.sleep(0.1)", f"../site-packages/slow_{number}_{processes}.py")
    script = write(f"for n in range(30): __import__(f'slow_{{n}}_{processes}')")
    assert mplearn.run_script(script, 1, stall=1.5, processes=processes).hazards == []


def test_loggers_folders_and_switches_are_a_threads_own(tmp_path, capsys):
    def program():
        import torch.distributed.nn.functional as differentiable

        rank, log = dist.get_rank(), logging.getLogger("a.library")
        if not log.handlers:
            log.addHandler(logging.StreamHandler())
        os.chdir(tmp_path / str(rank))
        torch.use_deterministic_algorithms(rank == 0)
        total = differentiable.all_reduce(torch.ones(1))
        log.warning(
            "%s %s", os.path.basename(os.getcwd()), torch.are_deterministic_algorithms_enabled()
        )
        return total.item()

    before = os.getcwd()
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
    with (
        pytest.warns(FutureWarning) if torch.__version__ >= "2.12" else pytest.MonkeyPatch.context()
    ):
        assert mplearn.run(program, 2).results == [2, 2]
    assert capsys.readouterr().err.splitlines() == ["[rank 0] 0 True", "[rank 1] 1 False"]
    assert os.getcwd() == before and not torch.are_deterministic_algorithms_enabled()


def test_a_changed_global_of_a_local_module_is_named(write, capsys, monkeypatch):
    source = "STEPS = 1\nCALLS = 0\ndef steps():\n global CALLS\n CALLS += 1\n return STEPS"
    monkeypatch.syspath_prepend(write(source, "settings.py").parent)
    import settings

    settings.steps()
    assert mplearn.run(settings.steps, 1).results == [1] and capsys.readouterr().err == ""
    settings.STEPS = 5
    assert mplearn.run(lambda: settings.steps(), 1).results == [1]
    assert "settings.STEPS differs" in one_line(capsys.readouterr().err)


@pytest.mark.parametrize("processes", [False, True])
def test_a_skip_in_a_rank_skips_the_test(processes):
    with pytest.raises(unittest.SkipTest, match="not here"):
        mplearn.run(lambda: pytest.skip("not here"), 2, processes=processes)


def test_a_module_runs_as_under_python_m(write, cli):
    write("", "package/__init__.py")
    write("NAME = 'part'", "package/part.py")
    write(
        "import sys\nfrom .part import NAME\nprint(__name__, NAME, sys.argv[1:])",
        "package/__main__.py",
    )
    done = cli("run", "-n", "1", "-m", "package", "--steps", "-m", cwd=os.getcwd())
    assert (done.returncode, done.stdout) == (0, "[rank 0] __main__ part ['--steps', '-m']\n")
    with pytest.raises(mplearn.RankError, match="No module named"):
        mplearn.run_script("package.absent", 1, module=True)
    for name, words in (("absent", "no module 'absent'"), ("train.py", "module's name")):
        with pytest.raises(mplearn.UsageError, match=words):
            mplearn.run_script(name, 1, module=True)


def test_a_process_has_its_own_profiler_and_debugger(write, capsys, monkeypatch):
    script = """
        import os, torch
        with torch.profiler.profile() as profile:
            torch.ones(2, 2, device="cuda") @ torch.ones(2, 2, device="cuda")
        names = {event.name for event in profile.events()}
        if os.environ["RANK"] == "1":
            breakpoint()
        print("done")
    """
    typed, prompts = iter(["p 'aten::mm' in names", "continue"]), []
    monkeypatch.setattr("builtins.input", lambda prompt: prompts.append(prompt) or next(typed))
    mplearn.run_script(write(script), 2)
    assert prompts == ["(rank 1) "] * 2
    assert {"[rank 0] done", "[rank 1] True", "[rank 1] done"} <= {*printed(capsys)}
