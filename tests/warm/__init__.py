"""A stand-in for `python` that has imported torch already.

The tests start hundreds of commands, kernels and torchrun workers, and each would spend seconds on
that import. This forks them from one server instead. A fork gets the caller's arguments, folder,
environment, descriptors and signals, imports mplearn itself, and ends by Python's ordinary exit.
Tests of what is imported, or of which process outlives which, must use the real Python.
"""
