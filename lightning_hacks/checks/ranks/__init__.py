"""The ranks, compared with each other."""
