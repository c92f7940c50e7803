"""What `EarlyStopping` remembers of a run."""

import math
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from lightning_hacks.core.findings import Finding


class Phase(Enum):
    STARTING = "a fit is set up, and has not begun to train"
    TRAINING = "checks count, and the run may be stopped"
    ENDED = "the fit is over, has failed, or is a fast_dev_run"
    EVALUATING = "the Trainer runs validate, test or predict"


@dataclass
class CheckHistory:
    """How many checks were made, after which batch the latest came, and which was best."""

    checks: int = 0
    at_batch: int = -1
    best: dict[str, Any] | None = None
    best_is_latest: bool = False

    def add(self, check: dict[str, Any], at_batch: int, mode: str) -> None:
        """`check` has the form of the report's `best`."""
        value, sign = check["value"], 1 if mode == "min" else -1
        self.checks, self.at_batch = self.checks + 1, at_batch
        self.best_is_latest = math.isfinite(value) and (self.best is None or sign * value < sign * self.best["value"])
        if self.best_is_latest:
            self.best = check


@dataclass
class FlaggedFindings:
    """The code and subject of each finding that is to stop the run, unless it ends before the run may be stopped."""

    keys: list[list[str | None]] = field(default_factory=list)

    def add(self, news: list[Finding], codes: list[str]) -> None:
        self.keys += [[each.code, each.subject] for each in news if each.code in codes]

    def first_open(self, findings: list[Finding], codes: list[str]) -> Finding | None:
        flagged = (each for each in findings if each.code in codes and [each.code, each.subject] in self.keys)
        return next((each for each in flagged if each.resolved_at is None), None)
