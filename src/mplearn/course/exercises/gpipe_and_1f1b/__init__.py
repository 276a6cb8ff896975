"""Lesson 08's exercises."""

from mplearn.course.exercises.gpipe_and_1f1b.definitions import EXERCISES

__all__ = ["EXERCISES"]
