"""Tensors, modules and losses to small summaries."""
