"""What the rules are told beside the curve."""

from dataclasses import dataclass


@dataclass
class Context:
    """What is known of a training loss and its run."""

    name: str = "loss"
    total_steps: int | None = None
    """The step at which the run is planned to end."""
    chance: float | None = None
    """The loss of a model that ignores its input."""
    chance_is: str | None = None
    """That level in words, such as "chance for 10 classes"."""
    non_negative: bool = False
    adversarial: bool = False
    """Whether the loss has an opponent, as in a GAN, and so is not expected to fall."""
    epoch_points: int | None = None
    """How many points make an epoch."""
