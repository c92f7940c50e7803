"""Rules about the data: what enters the model, the labels, repeats, and training against validation."""

STALLED = ("at-chance", "plateau")
UNSTABLE = ("oscillation", "loss-spike", "divergence")
STRAINED = ("initial-loss", "exploding-gradient", "vanishing-gradient", "dead-units", "no-gradient", "update-ratio")
