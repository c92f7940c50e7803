"""A set's error by class and by the user's slices."""

from typing import Any

import numpy as np

from lightning_hacks.analysis.gaps.rules.mismatch import Separation
from lightning_hacks.analysis.scoring.score import Score
from lightning_hacks.core.intervals import Level

MOST_SLICES = 50  # rows of each kind in the report; with more classes, those that are most surely bad are kept
MOST_EXAMPLES = 12  # dev examples named as least like training


def worst_first(score: Score) -> list[dict[str, Any]]:
    """The error rate of each class and slice or, where the model is no classifier, its loss."""
    rows = []
    for kind, groups in (("class", score.classes), ("slice", score.slices)):
        found = [_row(kind, name, parts, score) for name, parts in groups.items() if parts[:, 1].any()]
        rows += sorted(found, key=lambda row: -row["low"])[:MOST_SLICES]
    return sorted(rows, key=lambda row: -row["error"])


def _row(kind: str, name: str, parts: np.ndarray, score: Score) -> dict[str, Any]:
    level = Level.ratio(parts[:, 0], parts[:, 1], len(parts), share=bool(score.classes))
    low, high = level.interval()
    return {"name": name, "kind": kind, "error": level.value, "low": low, "high": high, "size": int(parts[:, 1].sum())}


def majority_error(score: Score) -> float | None:
    """The error rate of always answering the set's most common class."""
    counts = [parts[:, 1].sum() for parts in score.classes.values()]
    return float(1 - max(counts) / sum(counts)) if counts else None


def least_alike(score: Score, separation: Separation) -> list[dict[str, Any]]:
    order = np.argsort(-separation.scores)[:MOST_EXAMPLES]
    return [score.examples[row] | {"score": float(separation.scores[row])} for row in order]
