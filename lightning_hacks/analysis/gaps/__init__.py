"""Bias, variance and data mismatch."""
