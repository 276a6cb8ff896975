"""Programs for three ranks. Each gets an empty folder. A racy one is sound with `fixed=True`.

None of them raises when it loses its race, so that they can all share one launch.
"""

import contextlib
import fcntl
import json
import logging
import os
import pickle
import shutil
import tempfile
import time

import filelock
import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

RACY, SOUND = {}, {}


def racy(says):
    return lambda program: RACY.setdefault(program.__name__, (program, says))[0]


def sound(program):
    return SOUND.setdefault(program.__name__, program)


def old(path):
    """A file that every rank can read from now on."""
    if dist.get_rank() == 0:
        path.write_text("old")
    dist.barrier()
    return path


def barrier_if(fixed):
    if fixed:
        dist.barrier()


def ignoring_errors(read):
    with contextlib.suppress(BaseException):
        read()


def one():
    return torch.ones(1)


@racy("both write")
def every_rank_saves(rank, folder, fixed):
    torch.save(one(), folder / f"model{rank if fixed else ''}.pt")


@racy("both write")
def every_rank_saves_with_safetensors(rank, folder, fixed):
    if rank == 0 or not fixed:
        safetensors.torch.save_file({"w": one()}, str(folder / "model.safetensors"))


@racy("both write")
def every_rank_saves_through_a_package(rank, folder, fixed):
    if rank == 0 or not fixed:
        np.save(folder / "scores", np.ones(2))


@racy("both write")
def every_rank_starts_one_log(rank, folder, fixed):
    logging.FileHandler(folder / "log", mode="a" if fixed else "w").close()


@racy("appends to")
def a_header_truncates_the_log(rank, folder, fixed):
    if rank == 0:
        (folder / "log").write_text("step,loss\n")
    barrier_if(fixed)
    with open(folder / "log", "a") as log:
        log.write("1,2\n")


@racy("Rank 0 reads")
def the_read_comes_first(rank, folder, fixed):
    path = old(folder / "file")
    if rank == 0:
        path.read_text()
    barrier_if(fixed)
    if rank == 2:
        path.write_text("new")


@racy("close the file before")
def the_barrier_comes_before_the_close(rank, folder, fixed):
    with open(folder / "file", "w") if rank == 0 else contextlib.nullcontext() as file:
        if file:
            json.dump([1], file)
        if file and fixed:
            file.flush()
        dist.barrier()
    if rank == 1:
        (folder / "file").read_text()


@racy("Rank 0 reads")
def a_broadcast_orders_only_its_root(rank, folder, fixed):
    path = old(folder / "file")
    if rank == 1:
        path.write_text("new")
    dist.broadcast(one(), src=1 if fixed else 0)
    if rank == 0:
        path.read_text()


@racy("Rank 1 reads")
def a_reduce_orders_only_to_its_root(rank, folder, fixed):
    path = old(folder / "file")
    if rank == 0:
        path.write_text("new")
    dist.reduce(one(), dst=1 if fixed else 0)
    if rank == 1:
        path.read_text()


@racy("Rank 2 reads")
def sends_order_only_forwards(rank, folder, fixed):
    path = old(folder / "file")
    if rank == 0:
        path.write_text("new")
    step = 1 if fixed else -1
    if 0 <= rank - step < 3:
        dist.recv(one(), rank - step)
    if 0 <= rank + step < 3:
        dist.send(one(), rank + step)
    if rank == 2:
        path.read_text()


@racy("Rank 2 reads")
def the_reader_is_outside_the_group(rank, folder, fixed):
    group = dist.new_group([0, 2] if fixed else [0, 1])
    path = old(folder / "file")
    if rank == 0:
        path.write_text("new")
    if dist.get_rank(group) >= 0:
        dist.barrier(group)
    if rank == 2:
        path.read_text()


@racy("Rank 1 reads")
def only_a_wait_orders(rank, folder, fixed):
    path = old(folder / "file")
    if rank == 0:
        path.write_text("new")
    handle = dist.barrier(async_op=True)
    if fixed:
        handle.wait()
    if rank == 1:
        path.read_text()
    handle.wait()


@racy("Rank 1 reads")
def ddp_orders_in_backward(rank, folder, fixed):
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    path = old(folder / "file")
    if rank == 2:
        path.write_text("new")
    with contextlib.nullcontext() if fixed else model.no_sync():
        model(one()).backward()
    if rank == 1:
        path.read_text()


@racy("Rank 1 reads")
def a_key_orders_what_came_before_it(rank, folder, fixed):
    store, path = dist.distributed_c10d._get_default_store(), old(folder / "file")
    if rank == 0:
        store.set(f"{folder} starts", "")
        path.write_text("new")
        store.set(f"{folder} is done", "")
    if rank == 1:
        store.wait([f"{folder} is done" if fixed else f"{folder} starts"])
        path.read_text()


@racy("Rank 1 reads")
def a_marker_orders_what_came_before_it(rank, folder, fixed):
    path = old(folder / "file")
    if rank == 0:
        (folder / "starts").touch()
        path.write_text("new")
        (folder / "done").touch()
    while not os.path.exists(folder / ("done" if fixed else "starts")):
        time.sleep(0.001)
    if rank == 1:
        path.read_text()


@racy("renames a file to")
def an_atomic_save_still_needs_a_barrier(rank, folder, fixed):
    path = old(folder / "file")
    if rank == 0:
        (folder / "new").write_text("new")
        os.replace(folder / "new", path)
    barrier_if(fixed)
    path.read_text()


@racy("renames")
def a_folder_is_renamed_too_early(rank, folder, fixed):
    os.makedirs(folder / "unfinished", exist_ok=True)
    with open(folder / "unfinished" / f"shard{rank}", "w") as shard:
        dist.barrier()
        shard.write("values")
    barrier_if(fixed)
    if rank == 0:
        os.rename(folder / "unfinished", folder / "finished")


@racy("deletes")
def a_folder_is_deleted_under_a_reader(rank, folder, fixed):
    os.makedirs(folder / "inner", exist_ok=True)
    with old(folder / "inner" / "file").open() as file:
        file.read()
        time.sleep(0.05)  # so that the readers win
    barrier_if(fixed)
    if rank == 0:
        shutil.rmtree(folder / "inner")


@racy("creates the folder")
def one_rank_creates_the_folder(rank, folder, fixed):
    if rank == 0:
        os.makedirs(folder / "out")
    barrier_if(fixed)
    with contextlib.suppress(RuntimeError):
        torch.save(one(), folder / "out" / f"shard{rank}")


@racy("creates the folder")
def the_last_rank_creates_the_folder(rank, folder, fixed):
    if rank == 2 or fixed:
        (folder / "out" / "run").mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(RuntimeError):
        torch.save(one(), folder / "out" / "run" / f"shard{rank}")


@racy("exist_ok=True")
def every_rank_tests_and_creates(rank, folder, fixed):
    time.sleep(0.05 * rank)  # so that only rank 0 finds it missing
    if not fixed:  # noqa: SIM102
        if not os.path.exists(folder / "out"):
            os.makedirs(folder / "out")
    if not os.path.exists(folder / "other"):
        os.makedirs(folder / "other", exist_ok=True)
    (folder / "other" / f"shard{rank}").write_text("values")


@racy("both delete")
def every_rank_tests_and_deletes(rank, folder, fixed):
    path = old(folder / "file")
    time.sleep(0.05 * rank)
    if fixed:
        path.unlink(missing_ok=True)
    elif path.exists():
        path.unlink()


@racy("reads")
def a_rank_finds_no_checkpoint_yet(rank, folder, fixed):
    if rank == 0:
        time.sleep(0.02)
        torch.save(one(), folder / "model.pt")
    barrier_if(fixed)
    if os.path.exists(folder / "model.pt"):
        ignoring_errors(lambda: torch.load(folder / "model.pt"))


@sound
def a_loop_waits_to_load(rank, folder):
    if rank == 0:
        torch.save(one(), folder / "model.pt")
    while True:
        if os.path.exists(folder / "model.pt"):
            return ignoring_errors(lambda: torch.load(folder / "model.pt"))
        time.sleep(0.001)


@racy("lists the folder")
def results_are_merged_too_early(rank, folder, fixed):
    (folder / f"part-{rank}.json").write_text("1")
    barrier_if(fixed)
    if rank == 0:
        for path in folder.glob("part-*"):
            path.read_text()


@sound
def one_rank_keeps_a_log(rank, folder):
    with open(folder / "log", "w") if rank == 0 else open(os.devnull, "w") as log:
        for step in range(3):
            print(step, file=log, flush=True)
            dist.all_reduce(one())
        assert (folder / "log").read_text() == "0\n1\n2\n"


@sound
def every_rank_creates_and_catches(rank, folder):
    try:  # noqa: SIM105
        os.mkdir(folder / "out")
    except FileExistsError:
        pass
    with contextlib.suppress(FileExistsError):
        os.makedirs(folder / "a" / "b")
    os.makedirs(folder / "c" / str(rank))
    for name in ("out", "a", "c"):
        (folder / name / f"file{rank}").write_text("values")


@sound
def a_cache_is_renamed_into_place(rank, folder):
    if not (folder / "tokens").exists():
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            pickle.dump([1], file)
        os.replace(file.name, folder / "tokens")
    assert pickle.loads((folder / "tokens").read_bytes()) == [1]


@sound
def a_cache_is_filled_under_a_lock(rank, folder):
    with filelock.FileLock(folder / "lock", poll_interval=0.001):
        if not (folder / "tokens").exists():
            torch.save(one(), folder / "tokens")
    torch.load(folder / "tokens")


@sound
def a_file_is_changed_under_flock(rank, folder):
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "file").write_text(str(rank))


@sound
def ranks_poll_for_one_another(rank, folder):
    (folder / f"part{rank}").write_text("values")
    for _ in range(10_000):
        if len(os.listdir(folder)) == 3:
            break
        time.sleep(0.001)
    [path.read_text() for path in folder.iterdir()]


@sound
def a_read_is_tried_again(rank, folder):
    if rank == 2:
        (folder / "file").write_text("[1]")
    while True:
        try:
            return json.loads((folder / "file").read_text())
        except (OSError, ValueError):
            time.sleep(0.001)


@sound
def ranks_take_turns(rank, folder):
    for turn in range(3):
        if turn == rank:
            (folder / "file").write_text(str(rank))
        dist.monitored_barrier()


@sound
def each_rank_prunes_its_own(rank, folder):
    for step in range(3):
        torch.save(one(), folder / f"step{step}-rank{rank}")
        for path in sorted(folder.glob(f"*-rank{rank}"))[:-1]:
            torch.load(path)
            path.unlink()


@sound
def every_rank_cleans_up(rank, folder):
    with tempfile.TemporaryDirectory(dir=folder) as own:
        shutil.copy(__file__, own)
    dist.barrier()
    shutil.rmtree(folder, ignore_errors=True)


@sound
def a_log_outlives_its_folder(rank, folder):
    with open(folder / f"log{rank}", "w") as log:
        log.write("done")
        dist.barrier()
        if rank == 0:
            shutil.rmtree(folder)


@sound
def a_link_marks_the_end(rank, folder):
    if rank == 2:
        (folder / "step-1").write_text("values")
        os.symlink(folder / "step-1", folder / "latest")
    while not os.path.lexists(folder / "latest"):
        time.sleep(0.001)
    (folder / "step-1").read_text()


@sound
def ranks_fill_one_array(rank, folder):
    if rank == 0:
        np.memmap(folder / "array", mode="w+", shape=3).flush()
    dist.barrier()
    np.memmap(folder / "array", mode="r+")[rank] = rank


@sound
def torch_saves_a_distributed_checkpoint(rank, folder):
    state = {"w": one()}
    dcp.save(state, checkpoint_id=folder / "now")
    dcp.load(state, checkpoint_id=folder / "now")
    dcp.async_save(state, checkpoint_id=folder / "later").result()
    dcp.load(state, checkpoint_id=folder / "later")


def all_of_them(root, fixed, left_out=()):
    programs = {name: lambda *args, p=p: p(*args, fixed) for name, (p, _) in RACY.items()}
    for name, program in (programs | SOUND if fixed else programs).items():
        if name not in left_out:
            (root / name).mkdir(exist_ok=True)
            dist.barrier()
            program(dist.get_rank(), root / name)
            dist.barrier()
