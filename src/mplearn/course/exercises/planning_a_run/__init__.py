"""Lesson 15's exercises."""
