"""How much extra evaluation a fit can afford. Work is counted, not timed, so that runs repeat and ranks agree."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from lightning_hacks.analysis.scoring.sources import Source

REHEARSAL_COST = 3  # training steps charged for each rehearsed batch, whatever its size; a tiny model's costs about two
FEWEST = 500  # examples of each set in a look during the fit; an error rate is then within 4.5 points


def check_budget(share: float) -> float:
    if not (isinstance(share, int | float) and 0 <= share <= 1):
        raise ValueError(f"budget is a share of the fit's work, from 0 to 1, not {share!r}.")
    return share


@dataclass
class Budget:
    """The unit is one training batch. Evaluating an example counts as training on it, as when loading dominates."""

    share: float
    spent: float = 0
    most: int | None = None
    """The examples of each set in a look. The first look settles it, so that later ones see the same sample."""

    def take(self, steps: int, step_size: int, sources: Iterable[Source], batch_size: int, ranks: int) -> int | None:
        """The size of the look that `steps` training batches have paid for, if they have."""
        sizes = [source.size for source in sources]

        def cost(most: int) -> float:
            batches = sum(math.ceil(min(most, size) / batch_size / ranks) for size in sizes)
            return batches * (REHEARSAL_COST + batch_size / step_size)

        left, most = self.share * steps - self.spent, self.most or FEWEST
        if cost(most) > left:
            return None
        while not self.most and most < max(sizes) and cost(2 * most) <= left:
            most *= 2
        self.most, self.spent = most, self.spent + cost(most)
        return most
