"""Every exercise, in the order of the course. There is one module for each lesson."""

from mplearn.course.exercises.registry import EXERCISES, find

__all__ = ["EXERCISES", "find"]
