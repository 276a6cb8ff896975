"""Lesson 13's exercises."""

from mplearn.course.exercises.all_together.definitions import EXERCISES

__all__ = ["EXERCISES"]
