"""How the model and its loss are connected."""
