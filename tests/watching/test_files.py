"""Races on files are found from the messages between the ranks, whoever wins them."""

import json
import os
import time

import pytest
import torch
import torch.distributed as dist

import mplearn
from mplearn.tracing.locations import UNKNOWN
from mplearn.watching.files.races import FileMonitor
from mplearn.watching.files.sightings import FileAccess, Observed, Signalled
from tests.support import one_line
from tests.watching.file_programs import RACY, all_of_them

NEEDS_PROCESSES = "a_key_orders_what_came_before_it"  # a thread cannot wait for a store's key
FORMS = {
    "threads": ({"processes": False}, [NEEDS_PROCESSES]),
    "processes": ({"processes": True}, []),
}


@pytest.fixture(
    scope="module", params=["threads", pytest.param("processes", marks=pytest.mark.full)]
)
def launch(request, tmp_path_factory):
    options, left_out = FORMS[request.param]

    def hazards(fixed):
        arguments = tmp_path_factory.mktemp("files"), fixed, left_out
        return mplearn.run(all_of_them, 3, arguments, **options).hazards

    return hazards, left_out


def test_each_race_is_one_hazard(launch):
    hazards, left_out = launch
    found = hazards(fixed=False)
    assert sorted(h.location.function for h in found) == sorted(RACY.keys() - left_out)
    for hazard in found:
        assert hazard.kind == "file_race"
        assert RACY[hazard.location.function][1] in one_line(hazard)


def test_their_twins_and_other_sound_programs_pass(launch):
    assert launch[0](fixed=True) == []


def saves_too_late(path, how):
    if dist.get_rank() == 1:
        time.sleep(0.5 if how == "slowly" else 0)
        os.makedirs(path.parent, exist_ok=True)
        torch.save(torch.ones(1), path)
    else:
        torch.save(1, path.with_name("other")) if how == "folder" else torch.load(path)
    dist.barrier()


@pytest.mark.parametrize(
    ("how", "processes"),
    [("file", False), ("folder", False), pytest.param("slowly", True, marks=pytest.mark.full)],
)
def test_the_error_of_a_lost_race_names_it(how, processes, tmp_path):
    with pytest.raises(mplearn.RankError, match=r"(?s)Rank 0 raised.*file_race.*rank 1 "):
        mplearn.run(saves_too_late, 2, (tmp_path / "out" / "pt", how), processes=processes)


def test_a_file_that_nobody_writes_is_no_race(tmp_path):
    with pytest.raises(mplearn.RankError, match=r"Rank 0 raised FileNotFoundError") as raised:
        mplearn.run(lambda: torch.load(tmp_path / "pt"), 2)
    assert "file_race" not in str(raised.value)


def test_a_file_that_is_never_closed_is_written_at_the_end(tmp_path):
    kept = []

    def program():
        if dist.get_rank() == 1:
            kept.append(open(tmp_path / "json", "w"))  # noqa: SIM115
            json.dump([1], kept[0])
        dist.barrier()
        if dist.get_rank() == 0:
            json.loads((tmp_path / "json").read_text())

    with pytest.raises(mplearn.RankError, match=r"(?s)JSONDecodeError.*close the\sfile"):
        mplearn.run(program, 2)


@pytest.mark.parametrize("is_a_download", [False, True])
def test_each_node_may_fetch_what_it_does_not_have(is_a_download, tmp_path):
    def program(path):
        if os.environ["LOCAL_RANK"] == "0" and not path.exists():
            torch.save(1, path)
        dist.barrier()
        torch.load(path)

    def saves(path):
        if os.environ["LOCAL_RANK"] == "0":
            torch.save(1, path)

    found = mplearn.run(program if is_a_download else saves, 4, (tmp_path / "pt",), nodes=2).hazards
    assert [hazard.ranks for hazard in found] == ([] if is_a_download else [(0, 2)])
    assert all("assumes a shared file system" in one_line(hazard) for hazard in found)


def test_sightings_count_in_the_order_of_their_times():
    monitor = FileMonitor(2, backlog=10)
    monitor.seen(Observed(1, "key", when=3))
    monitor.seen(FileAccess(1, "read", "/file", UNKNOWN, 0, True, when=4))
    monitor.seen(FileAccess(0, "write", "/file", UNKNOWN, 0, True, when=1))
    monitor.seen(Signalled(0, "key", when=2))
    assert list(monitor.hazards()) == []


@pytest.mark.full
def test_a_parent_may_write_before_its_ranks_and_read_after_them(tmp_path):
    (tmp_path / "train.py").write_text(
        "import pathlib, torch.distributed as dist, torch.multiprocessing as mp\n"
        "folder = pathlib.Path(__file__).parent\n"
        "def work(rank, saved):\n"
        "    dist.init_process_group('gloo', 'tcp://127.0.0.1:29500', rank=rank, world_size=2)\n"
        "    text = (folder / 'config').read_text()\n"
        "    if rank == 0:\n"
        "        (folder / 'result').write_text(text)\n"
        "        saved.set()\n"
        "    saved.wait()\n"
        "    (folder / 'result').read_text()\n"
        "if __name__ == '__main__':\n"
        "    (folder / 'config').write_text('1')\n"
        "    mp.spawn(work, (mp.get_context('spawn').Event(),), nprocs=2)\n"
        "    assert (folder / 'result').read_text() == '1'\n"
    )
    assert mplearn.run_script(tmp_path / "train.py", 2).hazards == []
