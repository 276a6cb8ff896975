"""Lesson 09's exercises."""

from mplearn.course.exercises.shrinking_the_bubble.definitions import EXERCISES

__all__ = ["EXERCISES"]
