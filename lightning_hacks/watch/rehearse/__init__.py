"""Run the user's code on a copy of their module."""
