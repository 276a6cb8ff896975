"""`mplearn train` is killed, on one machine or on one of two, and loses only its unsaved steps."""

import contextlib
import json
import sys
import zipfile
from pathlib import Path

import pytest

from mplearn import UsageError
from mplearn.launch.backends import loopback_environment, python_environment
from mplearn.models import PretrainedGPT2
from mplearn.training import Layout, train
from mplearn.training.checkpoints import latest
from mplearn.training.recipe import choose_model
from tests.support import eventually, is_alive, unused_port

psutil = pytest.importorskip("psutil")

CONFIG = choose_model("tiny", {"layers": 2, "hidden": 8, "heads": 2, "positions": 8})
TRAIN = "-m mplearn train --layers 2 --hidden 8 --heads 2 --seq 8 --batch 4 --dtype float64 --json"
SAVING = "--checkpoint-dir run --save-every 2"
ENDLESS = "--steps 5000"


class Command:
    """A Python process with its output in files, which no reader has to keep up with."""

    def __init__(self, words, folder, name):
        self.out, self.err = folder / f"{name}.out", folder / f"{name}.err"
        environment = python_environment() | loopback_environment() | {"OMP_NUM_THREADS": "1"}
        with self.out.open("w") as out, self.err.open("w") as err:
            self.process = psutil.Popen(
                [sys.executable, *words.split()],
                cwd=folder,
                env=environment,
                stdout=out,
                stderr=err,
            )
        self._family = set()

    def losses(self):
        lines = map(json.loads, self.out.read_text().split("\n")[:-1])
        return {line["step"]: line["loss"] for line in lines}

    def wait_for_step(self, step):
        eventually(lambda: step in self.losses() or self.process.poll() is not None, 200)
        assert step in self.losses(), self.err.read_text()

    def family(self):
        """It and all that it has started. torchrun's workers leave its process group."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._family |= {self.process, *self.process.children(recursive=True)}
        return self._family

    def kill_all(self):
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


@pytest.fixture
def start(tmp_path):
    commands = []

    def start(words):
        commands.append(Command(words, tmp_path, str(len(commands))))
        return commands[-1]

    yield start
    for command in commands:
        command.kill_all()


def two_nodes(start, flags):
    torchrun = (
        "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 "
        f"--master-port {unused_port()} --local-addr 127.0.0.1"
    )
    return [start(f"{torchrun} --node-rank {n} {TRAIN} --backend gloo {flags}") for n in (0, 1)]


def assert_as_unbroken(before, saved, after):
    unbroken = train(CONFIG, steps=max(after), batch=4, dtype="float64").losses
    assert list(after) == [saved + 1, saved + 2, saved + 3]
    losses = [before[step] for step in range(1, saved + 1)] + list(after.values())
    assert losses == pytest.approx(unbroken, abs=1e-9, rel=0)


@pytest.mark.full
def test_one_of_two_nodes_dies_and_the_job_resumes_under_another_layout(start, tmp_path, request):
    survivor, victim = two_nodes(start, f"--dp 2 --zero 3 {SAVING} {ENDLESS}")
    survivor.wait_for_step(6)
    everyone = survivor.family() | victim.family()
    victim.kill_all()
    assert survivor.process.wait(200) != 0
    assert eventually(lambda: not any(is_alive(process.pid) for process in everyone))

    saved = latest(tmp_path / "run").step
    assert saved >= max(4, max(survivor.losses()) - 2)
    request.getfixturevalue("warm")  # only now: the processes above must be our own children
    nodes = two_nodes(start, f"--pp 2 {SAVING} --resume --steps {saved + 3}")
    assert [node.process.wait(200) for node in nodes] == [0, 0], nodes[0].err.read_text()
    assert_as_unbroken(survivor.losses(), saved, nodes[0].losses())
    assert nodes[1].losses() == {}


@pytest.mark.full
@pytest.mark.parametrize("backend", ["sim", pytest.param("gloo", marks=pytest.mark.full)])
def test_sigkill_frees_the_folder_and_leaves_a_checkpoint(backend, start, tmp_path):
    def resume(steps):
        return train(steps=steps, checkpoint_dir=tmp_path / "run", resume=True).losses

    first = start(f"{TRAIN} --tp 2 --backend {backend} {SAVING} {ENDLESS}")
    first.wait_for_step(4)  # a step is printed just before it is saved
    with pytest.raises(UsageError, match="Another run is writing"):
        resume(1)
    everyone = first.family()
    first.process.kill()  # the command alone: its workers must follow by themselves
    first.process.wait()
    assert eventually(lambda: not any(is_alive(process.pid) for process in everyone))

    saved = latest(tmp_path / "run").step
    assert saved >= max(first.losses()) - 2
    after = dict(enumerate(resume(saved + 3)[saved:], saved + 1))
    assert_as_unbroken(first.losses(), saved, after)
    assert not list((tmp_path / "run").glob(".mplearn-unfinished-*"))


def test_a_checkpoint_of_format_1_still_resumes_and_exports(cli, tmp_path):
    """The archive holds what the first release wrote. If this fails, fix the code, and not that."""
    zipfile.ZipFile(Path(__file__).with_name("checkpoint_format_1.zip")).extractall(tmp_path)
    done = cli("export", "run", "model")
    assert (done.returncode, done.stdout) == (0, "Wrote the model of step 3 to model.\n")
    assert PretrainedGPT2(tmp_path / "model").load().config == latest(tmp_path / "run").config

    files = {"data": tmp_path / "text.txt", "checkpoint_dir": tmp_path / "run"}
    losses = train(layout=Layout(dp=2), steps=6, resume=True, **files).losses
    unbroken = json.loads((tmp_path / "losses.json").read_text())
    assert losses == pytest.approx(unbroken, abs=1e-9, rel=0)


def test_export_needs_a_checkpoint(cli, tmp_path):
    done = cli("export", "absent", "model")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "There is no checkpoint in absent" in done.stderr
    assert not any(tmp_path.iterdir())
