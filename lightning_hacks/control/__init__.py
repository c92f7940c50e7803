"""The callbacks that act on a run."""
