"""Lesson 10's exercises."""

from mplearn.course.exercises.sequence_parallel.definitions import EXERCISES

__all__ = ["EXERCISES"]
