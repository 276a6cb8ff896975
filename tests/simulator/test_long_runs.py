"""A run that keeps only its recent calls says the same as one that keeps all, and does not grow."""

import gc
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import _functional_collectives as functional

import mplearn
from tests.simulator import generated
from tests.simulator.test_program_properties import FAULTS, examples, faulty_programs, programs

pytestmark = pytest.mark.usefixtures("shared_modules")

QUEUE_FAULTS = (
    generated.swap_calls_of_two_channels,
    generated.swap_tags,
    generated.unbatch_one_end,
    generated.begin_with_a_batch_among_some,
    generated.make_a_buffer_strided,
    generated.skip_a_call,
)


def verdict(function, ranks, *args, **options):
    try:
        run = mplearn.run(function, ranks, args, **options)
    except (mplearn.DeadlockError, mplearn.MismatchError) as error:
        return f"{error.cause}: {error}"
    return run.summary(), [(str(hazard), hazard._hang) for hazard in run.hazards]


def check_same_verdict(program):
    call = generated.execute, len(program.scripts), program.scripts
    assert verdict(*call, recent_calls=1) == verdict(*call)


def with_fault(fault):
    return faulty_programs(fault).map(lambda rank_and_program: rank_and_program[1])


@examples(15)
@given(st.one_of(programs(), *map(with_fault, QUEUE_FAULTS)))
def test_a_window_of_one_call_gives_the_same_verdict(program):
    check_same_verdict(program)


@pytest.mark.full
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_window_of_one_call_gives_the_same_verdict_on_each_fault(fault):
    examples(12)(given(with_fault(fault))(check_same_verdict))()


def skips_one_barrier(at):
    for step in range(90):
        if (dist.get_rank(), step) != (1, at):
            dist.barrier()
        dist.barrier()


@pytest.mark.parametrize("at", [5, 88])
def test_a_skipped_collective_is_named_however_long_ago_it_was(at):
    text = verdict(skips_one_barrier, 2, at, recent_calls=4)
    assert f"first differ at their collective number {2 * at + 1}:" in text
    assert "rank 0 has started 180 collectives and rank 1 has started 179" in text
    assert "rank 1 skipped" in text


def test_partners_on_different_lines_have_skipped_nothing():
    def program():
        for _ in range(80):
            if dist.get_rank() == 0:
                dist.barrier()
            else:
                dist.barrier(async_op=True).wait()
        dist.all_reduce(torch.zeros(1 + dist.get_rank()))

    assert verdict(program, 2, recent_calls=4).startswith("shape_mismatch")


def test_the_counts_in_a_hang_are_those_of_the_whole_run():
    def program():
        for _ in range(31 - dist.get_rank()):
            (dist.recv if dist.get_rank() else dist.send)(torch.zeros(1), 1 - dist.get_rank())

    text = verdict(program, 2, recent_calls=2)
    assert "31 sends to rank 1, and rank 1 has started 30 receives" in " ".join(text.split())


def makes_mistakes_at_every_step(steps):
    """Returns how many objects of each type are alive, after each half of the steps."""
    peer, counts = 1 - dist.get_rank(), []
    for step in range(1, steps + 1):
        x = torch.zeros(2, 2)
        dist.isend(x.clone(), peer, tag=step)
        dist.recv(x, peer, tag=step)
        dist.all_reduce(x.t())
        functional.wait_tensor(functional.all_reduce(x, "sum", dist.group.WORLD))
        if step % (steps // 2) == 0 and peer:
            gc.collect()
            counts.append(Counter(type(each).__name__ for each in gc.get_objects()))
    return counts


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"processes": True}, marks=pytest.mark.full),
        pytest.param({"backend": "gloo", "gpus": True}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_nothing_piles_up(options, monkeypatch):
    steps = 600  # in processes, the limits keep their real size
    if not options:
        monkeypatch.setattr("mplearn.simulator.handles._RETIRED_HANDLES", 4)
        monkeypatch.setattr("mplearn.simulator.rank._FEW_UNWAITED", 4)
        monkeypatch.setattr("mplearn.tracing.history.LOOK_AHEAD", 4)
        monkeypatch.setattr("mplearn.watching.steps.links._KEPT_CALLS", 4)
        steps = 120
    run = mplearn.run(makes_mistakes_at_every_step, 2, (steps,), recent_calls=2, **options)
    assert {h.kind for h in run.hazards} - {"device"} == {
        "never_waited",
        "not_contiguous",
        "ordering",
    }
    assert f"{8 * steps:,} communication calls" in run.summary()
    assert [events[-1].index for events in run.trace] == [4 * steps - 1] * 2
    half_way, at_the_end = run.results[0]
    for name in ("Event", "Hazard", "Handle", "PendingCall", "_Launch"):
        assert at_the_end[name] - half_way[name] < steps // 4, name


def test_handles_that_are_kept_for_later_still_work(monkeypatch):
    def program():
        rank, world = dist.get_rank(), dist.group.WORLD
        first, late = functional.all_reduce_coalesced([torch.ones(1), torch.ones(2)], "sum", world)
        first.wait()
        sums = [torch.tensor(step + rank) for step in range(20)]
        handles = [dist.all_reduce(x, async_op=True) for x in sums]
        for _ in range(3):
            functional.all_reduce(torch.ones(1), "sum", world).wait()
        for handle in handles:
            handle.wait()
        return late.wait().tolist(), [int(x) for x in sums]

    monkeypatch.setattr("mplearn.simulator.handles._RETIRED_HANDLES", 1)
    monkeypatch.setattr("mplearn.simulator.rank._FEW_UNWAITED", 1)
    run = mplearn.run(program, 2, recent_calls=1, timeout=10)
    assert run.hazards == []
    assert run.results[0] == ([2, 2], list(range(1, 40, 2)))


@pytest.mark.parametrize("options", [{"recent_calls": 0}, {"recent_calls": 5, "measure": True}])
def test_a_window_that_cannot_work_is_refused(options):
    with pytest.raises(mplearn.UsageError, match="recent_calls"):
        mplearn.run(print, 2, **options)
