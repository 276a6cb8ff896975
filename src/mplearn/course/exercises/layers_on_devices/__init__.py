"""Lesson 07's exercises."""

from mplearn.course.exercises.layers_on_devices.definitions import EXERCISES

__all__ = ["EXERCISES"]
