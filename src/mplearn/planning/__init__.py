"""Predict a training step's time and memory from formulas, and search for the best layout."""

from mplearn.planning.configs import ModelShape
from mplearn.planning.estimates import Estimate, estimate
from mplearn.planning.plans import Plan, plan

__all__ = ["Estimate", "ModelShape", "Plan", "estimate", "plan"]
