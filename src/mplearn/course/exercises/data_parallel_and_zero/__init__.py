"""Lesson 12's exercises."""

from mplearn.course.exercises.data_parallel_and_zero.definitions import EXERCISES

__all__ = ["EXERCISES"]
