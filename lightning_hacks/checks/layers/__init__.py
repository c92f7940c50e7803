"""Activations, gradients and updates, layer by layer."""
