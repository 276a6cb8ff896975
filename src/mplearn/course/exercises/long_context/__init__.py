"""Lesson 11's exercises."""

from mplearn.course.exercises.long_context.definitions import EXERCISES

__all__ = ["EXERCISES"]
