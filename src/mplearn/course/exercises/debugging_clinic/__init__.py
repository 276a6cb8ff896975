"""Lesson 16's exercises: six repairs, whose ids, statements and first hints name no fault."""
