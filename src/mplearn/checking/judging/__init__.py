"""Decide whether the ranks' numbers are the reference's, and say how they differ."""
