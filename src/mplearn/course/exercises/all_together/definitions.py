"""Lesson 13's exercises."""

from mplearn.course.exercise import Exercise
from mplearn.course.exercises.all_together.batches import batch_cases
from mplearn.course.exercises.all_together.checkpoints import checkpoint_cases, misplaced_overlap
from mplearn.course.exercises.all_together.groups import group_cases

EXERCISES = [
    Exercise("build_groups", "group_along", group_cases).with_hints(
        "Write the ranks 0 to 5 as a 3 × 2 table. Which are the groups along each axis, and "
        "what do the members of one group have in common?",
        "Ranks belong together if their coordinates agree on every axis that is not in `axes`. "
        "Every rank must create all of those groups, in one order, even the ones it is not in.",
        "View `torch.arange(n)` in the mesh's shape. Move the wanted axes to the end, and "
        "reshape so that each row is one group. Call `new_group` for every row, and keep the "
        "result for the row that holds this rank.",
    ),
    Exercise("shard_data", "my_batches", batch_cases).with_hints(
        "Of a rank's four coordinates, one chooses its sequences, one chooses its positions in "
        "them, and two must make no difference.",
        "`mesh.get_local_rank(axis)` is a coordinate, and `mesh[axis].size()` is a degree. Share "
        "out the batch's indices, not its tensors, so that you read only your own.",
        "In an endless loop: take this replica's share of the indices from `position` on, read "
        "and stack them, shift to get tokens and targets, keep this context rank's piece of "
        "each, and yield. Then move `position` on by the whole batch.",
    ),
    Exercise("reshard_checkpoint", "load_stage", checkpoint_cases, [misplaced_overlap]).with_hints(
        "Forget how the checkpoint was saved. For each parameter, ask which whole tensor it is "
        "a part of, and at which offsets its first element lies.",
        "Both the stage's first layer and a shard's first row or column are sums of the sizes "
        "before them: see `shard_sizes`. In each dimension, two intervals overlap from the "
        "larger start to the smaller end.",
        "For each parameter, renumber its key and find its offsets. For each box of that key, "
        "intersect in every dimension, and skip the box if any is empty. Read the overlap less "
        "the box's offsets, and write it at the overlap less the shard's offsets.",
    ),
]
