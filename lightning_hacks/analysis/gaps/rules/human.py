"""The human level: from several baselines, or from how well annotators agree."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_hacks.core.findings import UsageError
from lightning_hacks.core.intervals import Level, Scale

Baselines = float | Sequence[float] | Mapping[str, float]


@dataclass
class HumanLevel:
    """What the user knows of the human level. `size` is the number of examples that it was measured on."""

    baselines: dict[str, float]
    size: int | None
    assumed: bool

    def level(self, scale: Scale) -> Level | None:
        if not self.baselines:
            return None
        return Level(best_baseline(self.baselines, higher_is_better=scale.higher_is_better)[1], self.size)

    def check_units(self, scale: Scale, guessing: float | None) -> None:
        if (human := self.level(scale)) and guessing is not None and scale.sign * (human.value - guessing) > 0:
            raise UsageError(
                f"human_level={human.value:g} is worse than guessing, whose {scale.name} is {guessing:.2g}. "
                f"Are accuracy and error mixed up? The level is in units of {scale.name}: try {1 - human.value:g}."
            )


def check_baselines(baselines: Any) -> dict[str, float]:
    """The levels by name. Those given without a name get their position."""
    if not isinstance(baselines, Mapping):
        baselines = baselines.tolist() if hasattr(baselines, "tolist") else baselines
        baselines = dict(enumerate(baselines if isinstance(baselines, list | tuple) else [baselines], 1))
    try:
        levels = {str(name): float(level) for name, level in baselines.items()}
    except (TypeError, ValueError):
        levels = {}
    if not levels or not all(map(math.isfinite, levels.values())):
        raise ValueError(f"The human level is a number, or a list or dict of numbers, not {[*baselines.values()]}.")
    return levels


def best_baseline(levels: Mapping[str, float], *, higher_is_better: bool) -> tuple[str, float]:
    """The best one counts, since the lowest possible error is no higher than anyone's."""
    return (max if higher_is_better else min)(levels.items(), key=lambda item: item[1])


def annotator_error(labels: Iterable[Iterable[Hashable]]) -> float:
    """One annotator's error rate, estimated from how often annotators agree. Use it as `human_level`.

    `labels` has a row for each example, with the labels that it was given; None or NaN marks a missing one. Annotators
    are taken to err independently and evenly over the wrong classes. Two of them then agree with a chance of
    `(1 - e)**2 + e**2 / (classes - 1)`, which is solved for `e`. Mistakes that they share go unseen.
    """
    rows: Any = labels.to_numpy() if hasattr(labels, "to_numpy") else labels
    rows = rows.tolist() if hasattr(rows, "tolist") else list(rows)
    if not all(isinstance(row, Iterable) and not isinstance(row, str) for row in rows):
        raise ValueError("labels needs a row for each example, with a label from each annotator.")
    votes = [Counter(each for each in row if each is not None and each == each) for row in rows]
    shares = [
        sum(count * (count - 1) for count in vote.values()) / (vote.total() * (vote.total() - 1))
        for vote in votes
        if vote.total() > 1
    ]
    if not shares:
        raise ValueError("No example has two labels, so agreement cannot be measured.")
    classes = max(2, len(set().union(*votes)))
    chance_error = 1 - 1 / classes
    above_chance = (sum(shares) / len(shares) - 1 / classes) / chance_error
    if above_chance <= 0:
        raise ValueError("The annotators agree no more than guessing would. Is each row one example?")
    return chance_error * (1 - math.sqrt(min(above_chance, 1)))
