"""Figures that serve one lesson each."""
