"""Sound programs are never flagged, and a single fault in one always is.

To search further: `MPLEARN_EXAMPLES=50 pytest ...` tries 50 times as many programs.
"""

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

import mplearn
from tests import support
from tests.simulator import generated
from tests.simulator.generated import execute, expected_events, expected_results

pytestmark = pytest.mark.usefixtures("shared_modules")

programs = st.composite(generated.draw_program)


def examples(count):
    return settings(
        max_examples=support.examples(count),
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.filter_too_much],
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
    )


def run(program, **options):
    return mplearn.run(execute, len(program.scripts), args=(program.scripts,), **options)


@examples(25)
@given(programs())
def test_a_sound_program_is_not_flagged_and_computes_what_the_model_does(program):
    first = run(program)
    assert first.hazards == []
    assert first.results == expected_results(program)
    events = [[(e.kind, e.group, e.phase, e.blocking) for e in events] for events in first.trace]
    assert events == expected_events(program)
    assert run(program).trace == first.trace


GLOO_KINDS = [k for k in generated.KINDS if k != "all_to_all" or torch.__version__ >= "2.13"]


@settings(examples(3), phases=[Phase.generate])
@given(programs(including=tuple(dict.fromkeys(GLOO_KINDS)), kinds=GLOO_KINDS))
def test_gloo_gives_the_same_results_and_trace(program):
    real, simulated = run(program, backend="gloo"), run(program)
    assert real.hazards == simulated.hazards == []
    assert real.results == simulated.results == expected_results(program)
    assert real.trace == simulated.trace


ELSEWHERE = [{"processes": True}, {"backend": "gloo", "gpus": True}]


@pytest.mark.parametrize("options", ELSEWHERE, ids=str)
def test_ranks_that_are_processes_give_the_same_results_and_trace(options):
    @settings(examples(2), phases=[Phase.generate])
    @given(programs(including=tuple(dict.fromkeys(generated.KINDS))))
    def check(program):
        elsewhere = run(program, **options)
        assert {hazard.kind for hazard in elsewhere.hazards} <= {"device"}  # it uses CPU tensors
        assert elsewhere.results == expected_results(program)
        assert elsewhere.trace == run(program).trace

    check()


MISMATCH, DEADLOCK = "MismatchError", "DeadlockError"
# With one call too many or too few, later calls pair up wrongly. They may or may not look alike.
UNPAIRED = {MISMATCH, DEADLOCK}

# For each fault: the errors or kinds of hazard that fit it, and steps that give it a place.
FAULTS = {
    generated.skip_a_call: (UNPAIRED, ()),
    generated.add_a_call: (UNPAIRED, ()),
    generated.change_a_size: ({MISMATCH}, ()),
    generated.change_a_shape_but_not_the_size: ({MISMATCH}, ()),
    generated.change_a_dtype: ({MISMATCH}, ()),
    generated.change_an_op: ({MISMATCH}, ("all_reduce",)),
    generated.change_a_root: ({MISMATCH}, ("broadcast",)),
    generated.change_a_peer: (UNPAIRED, ("transfer",)),
    generated.change_a_tag: (UNPAIRED, ("transfer",)),
    generated.forget_the_group: (UNPAIRED, ("new_group",)),
    generated.swap_collectives_of_one_group: ({MISMATCH}, ("all_gather", "reduce")),
    generated.swap_calls_of_two_channels: ({DEADLOCK, "ordering"}, ("transfer", "all_reduce")),
    generated.swap_tags: ({*UNPAIRED, "tags"}, ("transfer",) * 3),
    generated.drop_a_wait: ({"never_waited"}, ()),
    generated.drop_the_wait_of_a_future: ({"never_waited"}, ("all_reduce",)),
    generated.take_a_future_that_gloo_lacks: ({"unsupported"}, ("reduce_scatter",)),
    generated.wait_twice: ({"waited_twice"}, ("transfer",)),
    generated.write_to_an_input_in_flight: ({"used_before_wait"}, ()),
    generated.write_to_an_output_in_flight: ({"used_before_wait"}, ("transfer",)),
    generated.make_a_buffer_strided: ({MISMATCH, "not_contiguous"}, ()),
    generated.unbatch_one_end: ({"half_batched"}, ("batch",)),
    generated.receive_from_any_source: ({*UNPAIRED, "any_source"}, ("transfer",)),
    generated.begin_with_a_batch_among_some: ({"early_batch"}, ()),
    generated.create_a_group_on_some_ranks_only: ({*UNPAIRED, "group_creation"}, ("new_group",)),
    generated.create_a_group_with_another_member: ({MISMATCH}, ("new_group",)),
}


@st.composite
def faulty_programs(draw, fault):
    variants = list(fault(draw(programs(including=FAULTS[fault][1]))))
    assume(variants)
    return variants[draw(st.integers(0, len(variants) - 1))]


def findings(program, **options):
    """The text of each kind of error or hazard that the program draws."""
    try:
        return {hazard.kind: str(hazard) for hazard in run(program, **options).hazards}
    except mplearn.Error as error:
        return {type(error).__name__: str(error)}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_single_fault_is_flagged(fault):
    @examples(6)
    @given(faulty_programs(fault))
    def check(rank_and_program):
        found = findings(rank_and_program[1])
        fitting = FAULTS[fault][0] & found.keys()
        assert fitting, f"found only {found}"
        for kind in fitting:
            for phrase in ("generated.py:", "Fails on:", "Fix:"):
                assert phrase in found[kind]

    check()


@pytest.mark.full
@pytest.mark.parametrize("options", ELSEWHERE, ids=str)
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_single_fault_is_flagged_in_processes_too(fault, options):
    @settings(examples(1), phases=[Phase.generate])
    @given(faulty_programs(fault))
    def check(rank_and_program):
        found = findings(rank_and_program[1], **options)
        assert FAULTS[fault][0] & found.keys(), f"found only {found}"

    check()
