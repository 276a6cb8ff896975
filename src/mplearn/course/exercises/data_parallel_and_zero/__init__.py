"""Lesson 12's exercises."""
