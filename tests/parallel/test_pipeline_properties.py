import itertools
from fractions import Fraction

from hypothesis import given, settings
from hypothesis import strategies as st

from mplearn.parallel.pipeline import Schedule, Step, find_problems, partition, time_schedule
from tests.parallel.oracle import run_in_group
from tests.parallel.pipeline_models import assert_step_matches, language_model, pipeline_of
from tests.support import examples


def may_follow(step, done, stages):
    kind, stage, i = step
    if kind == "F":
        return stage == 0 or ("F", stage - 1, i) in done
    if kind == "W":
        return ("B", stage, i) in done
    has_gradient = stage == stages - 1 or bool({("B", stage + 1, i), ("BW", stage + 1, i)} & done)
    return has_gradient and ("F", stage, i) in done


@st.composite
def valid_schedules(draw):
    """Any placement, any mix of whole and split backwards, and any order that can run."""
    random = draw(st.randoms(use_true_random=True))  # seeded by hypothesis
    ranks, microbatches = random.choice([1, 2, 3, 3, 4]), random.randint(1, 4)
    placement = [*range(ranks), *random.choices(range(ranks), k=random.randint(0, 3))]
    random.shuffle(placement)
    left = [
        Step(kind, stage, i)
        for stage, i in itertools.product(range(len(placement)), range(microbatches))
        for kind in random.choice([("F", "BW"), ("F", "B", "W")])
    ]
    rows, done = [[] for _ in range(ranks)], set()
    while left:
        step = random.choice([step for step in left if may_follow(step, done, len(placement))])
        rows[placement[step.stage]].append(step)
        left.remove(step)
        done.add(step)
    return Schedule(rows)


@settings(max_examples=examples(20))
@given(valid_schedules(), st.integers(1, 6), st.booleans(), st.integers(0, 1))
def test_any_valid_schedule_gives_one_devices_gradients_with_no_hazard(
    schedule, samples, recompute, outsiders
):
    def check(group, rank, n, device):
        model = language_model(schedule.stages, device)
        pipeline = pipeline_of(model, schedule, group, recompute=recompute)
        for _ in range(2):  # with headers, and without
            assert_step_matches(pipeline, model, samples, 2, device)

    run_in_group(check, outsiders + schedule.ranks, [outsiders + r for r in range(schedule.ranks)])


def can_run(schedule):
    """The definition, checked the slow way."""
    rows, done = [list(row) for row in schedule.steps], set()
    for stage, i in itertools.product(range(schedule.stages), range(schedule.microbatches)):
        kinds = sorted(step.kind for row in rows for step in row if step[1:] == (stage, i))
        owners = [row for row in rows if any(step.stage == stage for step in row)]
        if kinds not in (["BW", "F"], ["B", "F", "W"]) or len(owners) != 1 or not all(rows):
            return False
    while ready := [row for row in rows if row and may_follow(row[0], done, schedule.stages)]:
        done.add(ready[0].pop(0))
    return not any(rows)


@settings(max_examples=300)
@given(valid_schedules(), st.randoms(use_true_random=True))
def test_the_validator_agrees_with_the_definition_after_any_edit(schedule, random):
    assert find_problems(schedule) == () and Schedule.parse(str(schedule)) == schedule
    rows = [list(row) for row in schedule.steps]
    for _ in range(random.randint(1, 2)):
        row = random.choice([row for row in rows if row])
        step = row.pop(random.randrange(len(row)))
        rekinded = step._replace(kind=random.choice(["F", "B", "W", "BW"]))
        for each in random.choice([[step]] * 6 + [[], [step, step], [rekinded]]):
            target = row if random.random() < 0.9 else random.choice(rows)
            target.insert(random.randint(0, len(target)), each)
    if any(rows):
        edited = Schedule(rows)
        assert (time_schedule(edited, partial=True).problems == ()) == can_run(edited)


@given(st.lists(st.integers(0, 9) | st.floats(0, 1e6), min_size=1, max_size=8), st.data())
def test_no_partition_has_a_cheaper_dearest_part_or_ties_more_evenly(costs, data):
    parts = data.draw(st.integers(1, len(costs)))

    def dearest_and_squares(pieces):
        totals = [sum(Fraction(costs[layer]) for layer in piece) for piece in pieces]
        return max(totals), sum(total**2 for total in totals)

    found = partition(costs, parts)
    assert len(found) == parts and all(found)
    assert list(itertools.chain(*found)) == list(range(len(costs)))
    assert dearest_and_squares(found) == min(
        dearest_and_squares(itertools.starmap(range, itertools.pairwise([0, *cuts, len(costs)])))
        for cuts in itertools.combinations(range(1, len(costs)), parts - 1)
    )
