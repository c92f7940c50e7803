"""The loss curves and the learning rate."""
