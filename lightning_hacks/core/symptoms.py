"""Groups of codes that many causes explain."""

STALLED = ("at-chance", "plateau", "avoidable-bias")
UNSTABLE = ("oscillation", "loss-spike", "divergence")
STRAINED = ("initial-loss", "exploding-gradient", "vanishing-gradient", "dead-units", "no-gradient", "update-ratio")
