"""Mistakes in optimizer steps and data. Start at `watch.py`."""
