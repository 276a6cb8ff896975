"""Lesson 06's exercises."""

from mplearn.course.exercises.parallel_vocabulary.definitions import EXERCISES

__all__ = ["EXERCISES"]
