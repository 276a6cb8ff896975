"""Orders that depend on the hash seed. Start at `watch.py`."""
