"""Decide whether the ranks' numbers and costs are right, and name the causes that they show."""
