"""Inputs and outputs to look at."""
