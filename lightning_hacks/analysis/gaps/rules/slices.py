"""A set's error by class and by the user's slices."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_hacks.analysis.gaps.rules.mismatch import separate
from lightning_hacks.analysis.scoring.score import Score
from lightning_hacks.core.intervals import Level

MOST_SLICES = 50  # rows of each kind in the report; with more classes, those that are most surely bad are kept
MOST_EXAMPLES = 12  # dev examples named as least like training


def breakdown(scores: Mapping[str, Score], class_names: Sequence[str] = ()) -> dict[str, Any]:
    """Where the model errs on dev, and which dev examples are least like the training distribution."""
    if not (dev := scores.get("dev")):
        return {"slices": [], "majority": None, "mismatch": None}
    unseen = scores.get("train_dev")  # not train itself, whose features differ by having been fitted
    rows = _worst_first(dev, class_names)
    return {"slices": rows, "majority": _majority_error(dev), "mismatch": unseen and _unlike(unseen, dev)}


def _worst_first(score: Score, class_names: Sequence[str]) -> list[dict[str, Any]]:
    """The error rate of each class and slice or, where the model is no classifier, its loss."""
    uses = Counter(class_names)
    names = {at: name if uses[name] == 1 else f"{name} (class {at})" for at, name in enumerate(class_names)}
    classes = [
        _row("class", names.get(label, f"class {label}"), parts, score) | {"class": label}
        for label, parts in score.classes.items()
        if parts[:, 1].any()
    ]
    slices = [_row("slice", name, parts, score) for name, parts in score.slices.items() if parts[:, 1].any()]
    rows = [row for found in (classes, slices) for row in sorted(found, key=lambda row: -row["low"])[:MOST_SLICES]]
    return sorted(rows, key=lambda row: -row["error"])


def _row(kind: str, name: str, parts: np.ndarray, score: Score) -> dict[str, Any]:
    level = Level.ratio(parts[:, 0], parts[:, 1], len(parts), share=bool(score.classes))
    low, high = level.interval()
    return {"name": name, "kind": kind, "error": level.value, "low": low, "high": high, "size": int(parts[:, 1].sum())}


def _majority_error(score: Score) -> float | None:
    """The error rate of always predicting the set's most common class."""
    counts = [parts[:, 1].sum() for parts in score.classes.values()]
    return float(1 - max(counts) / sum(counts)) if counts else None


def _unlike(unseen: Score, dev: Score) -> dict[str, Any] | None:
    if (separation := separate(unseen.features, dev.features)) is None:
        return None
    order = np.argsort(-separation.scores)[:MOST_EXAMPLES]
    examples = [dev.examples[row] | {"score": float(separation.scores[row])} for row in order]
    return {"auc": separation.auc, "examples": examples}
