import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

import mplearn
from mplearn.launch.backends import loopback_environment, python_environment
from mplearn.models import GPTConfig
from mplearn.training import Layout, train
from mplearn.training.checkpoints import latest
from mplearn.training.recipe import MODELS, choose_model
from tests.training.test_checkpoint_folders import edit

CONFIG = GPTConfig(vocab=256, positions=8, hidden=8, heads=2, layers=2)
SMALL = ["--seq", "8", "--hidden", "8", "--heads", "2", "--layers", "2", "--dtype", "float64"]


def losses(layout=None, steps=4, **options):
    return train(CONFIG, layout, steps=steps, dtype="float64", **options).losses


def steps_in(stdout):
    return {line["step"]: line["loss"] for line in map(json.loads, stdout.splitlines())}


@pytest.mark.full
def test_the_defaults_learn(cli):
    done = cli("train")
    first, _, last = next(s for s in done.stdout.splitlines() if s.startswith("loss")).split()[1:]
    assert float(last) < float(first) / 2 and "A sample:" in done.stdout


def test_it_shows_progress_a_plot_and_a_sample(cli, tmp_path):
    (tmp_path / "my text.txt").write_text("abc " * 200)
    flags = ["--data", "my text.txt", "--plot", "loss.png", "--sample", "12", "--steps", "80"]
    done = cli("train", *SMALL, *flags)
    assert done.returncode == 0, done.stderr
    assert "step 80/80" in done.stdout and "tokens/s" in done.stdout
    assert "A sample:\n" + "abc " * 5 in done.stdout
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_json_from_real_processes_is_one_line_a_step(cli):
    done = cli("train", *SMALL, "--steps", "4", "--pp", "2", "--backend", "gloo", "--json")
    assert steps_in(done.stdout) == pytest.approx(dict(enumerate(losses(), 1)), abs=1e-9)


def test_the_encoding_is_shown_and_a_resume_keeps_it(cli, tmp_path):
    text = "Каждый ранг хранит только свою часть весов, а остальное получает от соседей.\n" * 9
    (tmp_path / "old.txt").write_bytes(text.encode("cp1251"))
    (tmp_path / "new.txt").write_bytes(text.encode())
    done = cli("train", *SMALL, "--data", "old.txt", "--steps", "1", "--json")
    assert "read as cp1251 (a guess" in done.stderr
    assert json.loads(done.stdout)["encoding"] == "cp1251"
    assert [*steps_in(done.stdout).values()] == losses(steps=1, data=tmp_path / "new.txt")

    old = {"data": tmp_path / "old.txt", "checkpoint_dir": tmp_path / "run", "resume": True}
    losses(steps=1, encoding="koi8-r", **old)
    assert losses(steps=2, **old) == losses(steps=2, data=old["data"], encoding="koi8-r")
    with pytest.raises(mplearn.UsageError, match="same --data and --encoding"):
        losses(steps=3, encoding="cp1251", **old)
    old["data"].write_bytes(old["data"].read_bytes().decode("koi8-r").encode("utf-16"))
    assert len(losses(steps=3, **old)) == 3


def test_format_1_names_no_encoding_and_its_windows_text_still_resumes(tmp_path):
    (tmp_path / "text.txt").write_bytes("Ærø: þær œuvres, 5 € ñ ¿ ÿ\n".encode("cp1252") * 9)
    files = {"data": tmp_path / "text.txt", "checkpoint_dir": tmp_path / "run"}
    losses(steps=1, encoding="cp1252", **files)
    edit(latest(tmp_path / "run").path, lambda manifest, _: manifest["notes"].pop("encoding"))
    losses(steps=2, resume=True, **files)
    assert latest(tmp_path / "run").notes["encoding"] == "cp1252"


def test_tiny_llama_samples_and_resumes_under_another_layout(cli, tmp_path):
    flags = "--model tiny-llama --layers 2 --seq 8 --batch 4 --dtype float64 --checkpoint-dir run"
    done = cli("train", *flags.split(), "--steps", "1", "--tp", "2", "--sample", "3")
    assert done.stderr.startswith("A Llama of 2 layers") and "A sample:" in done.stdout
    config = replace(MODELS["tiny-llama"], layers=2, positions=8)
    saving = {"steps": 3, "checkpoint_dir": tmp_path / "run", "resume": True, "sample": 3}
    with pytest.raises(mplearn.UsageError, match=r"a Llama .* family=llama.* --model tiny and"):
        train("tiny", **saving)
    resumed = train(None, Layout(dp=3, zero=3), **saving)
    unbroken = train(config, steps=3, batch=4, dtype="float64", sample=3)
    assert resumed.losses == pytest.approx(unbroken.losses, abs=1e-9, rel=0)
    assert resumed.sample == unbroken.sample


def test_size_flags_keep_a_llamas_proportions():
    for heads, kv_heads in (4, 2), (3, 3), (1, 1):
        config = choose_model("tiny-llama", {"heads": heads, "hidden": 24})
        assert (config.key_heads, config.mlp_hidden) == (kv_heads, 66)
        assert choose_model(config, {"heads": heads, "hidden": 24}) == config


def under_torchrun(*flags):
    here = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *here, "--nproc-per-node=2"]
    return subprocess.run(
        [*command, "-m", "mplearn", "train", *SMALL, "--backend", "gloo", *map(os.fspath, flags)],
        env=python_environment() | loopback_environment(),
        capture_output=True,
        text=True,
    )


@pytest.mark.full
def test_under_torchrun_the_ranks_become_replicas_and_a_refusal_is_said_once():
    done = under_torchrun("--steps", "4", "--zero", "2", "--json")
    assert steps_in(done.stdout) == pytest.approx(dict(enumerate(losses(), 1)), abs=1e-9)
    done = under_torchrun("--dp", "3")
    assert done.returncode and done.stderr.count("nearest possible layout is: --dp 2") == 1


def test_a_run_resumes_under_another_layout_with_its_saved_settings(tmp_path):
    losses(Layout(tp=2), 2, checkpoint_dir=tmp_path, batch=6, seed=5)
    resumed = train(None, Layout(dp=2, zero=3), steps=4, checkpoint_dir=tmp_path, resume=True)
    assert resumed.losses == pytest.approx(losses(batch=6, seed=5), abs=1e-9)


def test_a_resume_keeps_its_microbatches_and_so_its_dropout_masks(tmp_path):
    config, saving = replace(CONFIG, dropout=0.3), {"checkpoint_dir": tmp_path, "resume": True}
    train(config, steps=1, microbatches=3, **saving)
    assert train(steps=2, **saving).losses == train(config, steps=2, microbatches=3).losses
    train(steps=3, batch=2, **saving)
    assert latest(tmp_path).notes["microbatches"] == 2


def test_a_resume_that_would_not_be_one_is_refused(tmp_path):
    folder, other = tmp_path / "run", tmp_path / "other.txt"
    other.write_text("another text")
    before = losses(steps=1, checkpoint_dir=folder, resume=True)
    for options, phrase in [
        ({"model": "tiny"}, "positions=8, not 32"),
        ({"seed": 1}, "has --seed 0"),
        ({"data": other}, "another text"),
        ({"resume": False}, "--resume"),
    ]:
        with pytest.raises(mplearn.UsageError, match=phrase):
            train(**{"steps": 2, "checkpoint_dir": folder, "resume": True, **options})
    assert losses(steps=1, checkpoint_dir=folder, resume=True) == before


def test_a_loss_that_is_not_finite_stops_the_run():
    outcome = train(CONFIG, steps=20, lr=1e30)
    assert outcome.diverged and 0 < len(outcome.losses) < 20


def test_a_last_update_that_ruins_the_model_is_neither_saved_nor_sampled(tmp_path):
    assert train(CONFIG, steps=1, lr=1e30, sample=1).diverged
    assert train(CONFIG, steps=1, weight_decay=1e300, checkpoint_dir=tmp_path).diverged
    assert latest(tmp_path) is None


def test_a_seed_of_any_size_gives_a_sample():
    assert train(CONFIG, steps=1, seed=2**70, sample=1).sample


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"layout": Layout(tp=3)}, "nearest possible layout is: --tp 4"),
        ({"layout": Layout(dp=4), "microbatches": 5}, "--dp 4 --microbatches 4"),
        ({"model": "huge"}, "--model must be one of"),
        ({"dtype": "int8"}, "--dtype must be one of"),
        ({"lr": float("nan")}, "--lr must be"),
        ({"lr": 1e300}, "--lr can be at most"),
        ({"steps": 0}, "--steps must be"),
        ({"resume": True}, "need --checkpoint-dir"),
        ({"batch": 10**6}, "this machine has"),
        ({"batch": 10**9}, "--batch must be a whole number from 1 to 1,048,576"),
    ],
)
def test_refusals(options, phrase):
    with pytest.raises(mplearn.UsageError, match=phrase):
        train(**{"steps": 1, **options})
