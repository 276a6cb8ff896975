"""`mplearn.hint`."""

from collections import Counter

from mplearn.course.catalogue import MILESTONES, PROJECT, check_id
from mplearn.course.project import sources
from mplearn.errors import UsageError
from mplearn.wording import paragraph

_given: Counter[str] = Counter()


def hint(exercise_id: str) -> None:
    """Show one more of an exercise's three hints."""
    if not isinstance(exercise_id, str):
        raise UsageError('hint takes the exercise\'s id, in quotes, as in hint("global_mean").')
    _given[exercise_id] += 1
    show_hints(exercise_id, _given[exercise_id])


def show_hints(exercise_id: str, how_many: int) -> None:
    if exercise_id == PROJECT:
        raise UsageError(f"Name a milestone, from {PROJECT}_1 to {PROJECT}_{len(MILESTONES)}.")
    if check_id(exercise_id) in MILESTONES:
        hints = sources.hints(exercise_id)
    else:
        from mplearn.course.exercises import find  # only now, since it imports torch

        hints = find(exercise_id).hints
    for number, text in enumerate(hints[:how_many], start=1):
        print(paragraph(f"Hint {number} of {len(hints)}: {text}"))
