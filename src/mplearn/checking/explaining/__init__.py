"""Causes that only show when the reference is made to repeat the mistake.

Each module acts out one kind of mistake on one device, and names it only if that gives the ranks'
numbers. None of them runs unless a check has failed.
"""
