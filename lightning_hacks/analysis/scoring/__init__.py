"""Score the model on whole sets, outside Lightning's loops."""
