"""Ranks in one process: one thread each, and only one of them running at a time."""
