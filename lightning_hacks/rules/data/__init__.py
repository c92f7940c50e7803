"""Rules about the data: what enters the model, the labels, repeats, and training against validation."""
