"""Lesson 05's exercises."""

from mplearn.course.exercises.parallel_attention.definitions import EXERCISES

__all__ = ["EXERCISES"]
