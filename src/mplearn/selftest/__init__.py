"""The tests for a first run on real GPUs. They need no pytest, no Jupyter and no network."""
