"""Races on files. Start at `watch.py`."""
