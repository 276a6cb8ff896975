"""Lesson 15's exercises."""

from mplearn.course.exercises.planning_a_run.definitions import EXERCISES

__all__ = ["EXERCISES"]
