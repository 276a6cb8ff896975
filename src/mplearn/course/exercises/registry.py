"""Every exercise, in the order of the course. Each lesson has a module of its name.

Where that is a package, its exercises are in `definitions`.
"""

import importlib

from mplearn.course.catalogue import LESSONS, check_id
from mplearn.course.exercise import Exercise


def _of(lesson: str) -> list[Exercise]:
    module = importlib.import_module(f"{__package__}.{lesson.partition('_')[2]}")
    if hasattr(module, "__path__"):
        module = importlib.import_module(f"{module.__name__}.definitions")
    return module.EXERCISES


EXERCISES = {exercise.id: exercise for lesson in LESSONS for exercise in _of(lesson)}


def find(exercise_id: str) -> Exercise:
    return EXERCISES[check_id(exercise_id)]
