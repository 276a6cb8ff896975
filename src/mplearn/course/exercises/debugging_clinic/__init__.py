"""Lesson 16's exercises: six repairs, whose ids, statements and first hints name no fault."""

from mplearn.course.exercises.debugging_clinic.definitions import EXERCISES

__all__ = ["EXERCISES"]
