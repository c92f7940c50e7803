"""The example data and models."""
