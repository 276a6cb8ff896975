"""Find the causes that one tensor's numbers do not show, and say where the error begins.

Most modules act out one kind of mistake on one device, and name it only if that gives the ranks'
numbers. The rest read the trace or the probes. None of them runs unless a check has failed.
"""
