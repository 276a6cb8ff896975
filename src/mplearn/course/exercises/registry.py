"""Every exercise, in the order of the course. There is one module for each lesson."""

from __future__ import annotations

import difflib

from mplearn.course.exercise import Exercise
from mplearn.course.exercises import (
    all_together,
    column_and_row,
    data_parallel_and_zero,
    debugging_clinic,
    gpipe_and_1f1b,
    gradients_across_ranks,
    layers_on_devices,
    long_context,
    parallel_attention,
    parallel_vocabulary,
    planning_a_run,
    ranks_and_collectives,
    real_gpus,
    sequence_parallel,
    sharding_by_hand,
    shrinking_the_bubble,
    welcome,
)
from mplearn.errors import UsageError

_LESSONS = (
    welcome,
    sharding_by_hand,
    ranks_and_collectives,
    gradients_across_ranks,
    column_and_row,
    parallel_attention,
    parallel_vocabulary,
    layers_on_devices,
    gpipe_and_1f1b,
    shrinking_the_bubble,
    sequence_parallel,
    long_context,
    data_parallel_and_zero,
    all_together,
    real_gpus,
    planning_a_run,
    debugging_clinic,
)

EXERCISES: dict[str, Exercise] = {e.id: e for lesson in _LESSONS for e in lesson.EXERCISES}


def find(exercise_id: str) -> Exercise:
    if not isinstance(exercise_id, str):
        raise UsageError('The exercise\'s id comes first, in quotes: check("global_mean", answer).')
    if exercise_id not in EXERCISES:
        near = difflib.get_close_matches(exercise_id, EXERCISES, n=1)
        way_out = f"Did you mean {near[0]!r}?" if near else f"There are: {', '.join(EXERCISES)}."
        raise UsageError(f"There is no exercise {exercise_id!r}. {way_out}")
    return EXERCISES[exercise_id]
