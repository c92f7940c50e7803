"""The values that enter the model."""
