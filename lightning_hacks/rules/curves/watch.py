"""Feeds a stream of points to the curve rules."""

from typing import Any

import numpy as np

from lightning_hacks.findings import Verdict
from lightning_hacks.rules.curves import values
from lightning_hacks.rules.curves.context import Context
from lightning_hacks.rules.curves.summary import STEP, VALUE, Curve


class Watch:
    def __init__(self, context: Context) -> None:
        self.context, self.curve = context, Curve()
        self.broke = False

    def push(self, new: np.ndarray) -> list[Verdict]:
        verdicts: list[Verdict] = [values.NON_FINITE.passed()]
        finite = np.isfinite(new[VALUE])
        if not self.broke and not finite.all():
            self.broke, at = True, finite.argmin()
            before = new[VALUE, at - 1] if at else None
            verdicts.append(values.non_finite(self.context.name, int(new[STEP, at]), new[VALUE, at], before))
        new = new[:, finite]
        while new.shape[1]:
            self.curve.hold(new[:, : (taken := self.curve.missing)])
            new = new[:, taken:]
            if not self.curve.missing:
                self.curve.absorb()
        return verdicts

    def chart(self) -> dict[str, Any]:
        return self.curve.chart() if self.curve.count else {}
