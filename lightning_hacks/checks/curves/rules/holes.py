"""The stretches in which a curve is NaN or infinite, and whether it has recovered from them."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from lightning_hacks.checks.curves.rules import values
from lightning_hacks.checks.curves.rules.summary import STEP, VALUE
from lightning_hacks.core.findings import Verdict

MOST = 64  # stretches that are kept for the chart: the first ones, and the latest
RECOVERED = 128  # finite points in a row; a full window, so that a relapse is traced like a first failure
LULLS = 2  # a curve that fails again and again must stay finite this many times as long as it did between failures


@dataclass
class Holes:
    spans: list[list[int]] = field(default_factory=list)
    """The first and the last step of each stretch."""
    is_open: bool = False
    """Whether a finding has been made and has not ended."""
    streak: int = 0
    """The finite points since the last stretch."""
    back_at: int = 0
    """The step of the first of them."""
    lull: int = 0
    """The longest streak between two stretches of the open finding."""

    def push(self, name: str, new: np.ndarray, before: float | None, enough: int = RECOVERED) -> list[Verdict]:
        """`before` is the last finite value ahead of the points `new`. It has recovered after `enough` finite ones."""
        finite, verdicts = np.isfinite(new[VALUE]), list[Verdict]()
        edges = [0, *(np.flatnonzero(finite[1:] != finite[:-1]) + 1).tolist(), len(finite)] if len(finite) else []
        for start, end in pairwise(edges):
            first, last = int(new[STEP, start]), int(new[STEP, end - 1])
            if finite[start]:
                self.back_at = self.back_at if self.streak else first
                self.streak += end - start
                verdicts += self.recovery(name) if self.streak >= enough else []
                continue
            if not self.is_open:
                verdicts.append(values.non_finite(name, new[:, start], new[VALUE, start - 1] if start else before))
            if self.spans and not self.streak:
                self.spans[-1][1] = last
            else:
                self.spans[MOST - 1 :] = [[first, last]]
            self.is_open, self.streak, self.lull = True, 0, max(self.lull, self.streak) if self.is_open else 0
        return verdicts

    def recovery(self, name: str) -> list[Verdict]:
        """End the finding if the curve is finite again, and not merely between two failures."""
        if not (self.is_open and self.streak > LULLS * self.lull):
            return []
        self.is_open = False
        return [values.NON_FINITE.resolved(name, self.back_at)]
