"""What the curve rules are told beside the curve, and what those on lasting conditions answer."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from lightning_hacks.findings import Finding
from lightning_hacks.rules.metric_names import words

_OPPONENTS = frozenset({"gen", "generator", "disc", "discriminator", "critic", "adv", "adversarial", "gan", "actor"})
_PLAYER = re.compile(r"(?<![a-z])([gd][_/-]?loss|loss[_/-]?[gd]|err[gd])(?![a-z])", re.IGNORECASE)
_NEVER_NEGATIVE = frozenset({"mse", "rmse", "mae", "bce", "ce", "xent", "crossentropy", "huber"})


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
    """How many points make an epoch, if each epoch has the same batches in the same order."""


class Episode(NamedTuple):
    """A condition that has held from the step `since`, and is over once the loss is below `ends_below`."""

    finding: Finding
    since: int
    ends_below: float = math.inf


def sounds_adversarial(name: str) -> bool:
    return bool(_PLAYER.search(name)) or not _OPPONENTS.isdisjoint(words(name))


def sounds_non_negative(name: str) -> bool:
    found = set(words(name))
    return bool(found & _NEVER_NEGATIVE) and not found & {"log", "neg", "negative", "db", "diff", "delta"}
