"""Labels that have nothing to do with their inputs."""

from collections.abc import Iterator
from statistics import NormalDist

import numpy as np

from lightning_hacks.checks.data.rules.rows import (
    Part,
    Rows,
    ranks,
    some_columns,
    spaced,
    squared_distances,
    standardised,
)
from lightning_hacks.core.findings import Finding, Rule
from lightning_hacks.core.symptoms import STALLED

LABEL_NOISE = Rule(
    code="label-noise",
    severity="warning",
    detects="Labels that neither the model nor any simple test can relate to their inputs.",
    why="The model can only memorise them, and validation stays at chance.",
    fix="Check that inputs and labels are shuffled, sorted and filtered together, and look at a few pairs.",
    caveat="A relation as hidden as parity looks like none until the model finds it. A share of wrong labels passes.",
    explains=("overfitting", *STALLED),
)

DOUBT = 0.002  # the chance that one test sees a relation in unrelated labels; about ten are made
MIN_ROWS = 200  # enough to see a correlation of 0.25
MIN_RARE = 30  # samples outside the commonest class
NEIGHBOURS = 8
MAX_CLASSES = 32  # the commonest are tested


def can_tell(rows: Rows) -> bool:
    """Whether there are enough distinct samples, and enough variety in their labels, for silence to mean something."""
    if rows.labels is None or len(rows.distinct) < MIN_ROWS:
        return False
    if not rows.main.is_float and rows.table.shape[1] <= 3:  # ids of users and items: only a model can relate them
        return False
    counts = np.unique(rows.labels[rows.distinct], return_counts=True)[1]
    return counts.sum() - counts.max() >= MIN_RARE and (rows.classes is None or counts.max() >= 10)


def plainly_related(rows: Rows) -> bool:
    """The quick test, which most datasets pass: some column's mean depends on the label."""
    assert rows.labels is not None
    return correlated(some_columns(rows.table[rows.distinct], 256), rows.labels[rows.distinct])


def subtly_related(rows: Rows) -> bool:
    """Whether any view of the inputs correlates with the labels, or puts like labels side by side."""
    assert rows.labels is not None
    chosen = spaced(rows.distinct, 1024)
    labels = rows.labels[chosen]
    views = (some_columns(view, 512) for part in rows.parts[:4] for view in _views(part, chosen))
    return any(correlated(view, labels) or _neighbours_agree(view, labels) for view in views)


def correlated(table: np.ndarray, labels: np.ndarray) -> bool:
    """The largest correlation between a column and a class, against Bonferroni's bound."""
    # Clipping keeps one outlier in a rare class from passing for a relation.
    table, targets = standardised(standardised(table).clip(-2.5, 2.5)), _encoded(labels)
    common = (table != np.median(table[:64], 0)).sum(0) >= 20 if table.size else []
    if not np.any(common) or not targets.size:
        return False
    scores = np.abs(table[:, common].T @ targets) / np.sqrt(len(table))
    return bool(scores.max() > -NormalDist().inv_cdf(DOUBT / 2 / scores.size))


def has_learned(scores: np.ndarray, labels: np.ndarray, samples: int) -> bool:
    """Whether the model's outputs follow the labels. A mask or a vector must follow more than its average shape."""
    scores = np.nan_to_num(scores, posinf=0, neginf=0)
    if len(labels) == samples or len(labels) % samples or scores.shape[1] > 1:
        return correlated(scores, labels)
    outputs, targets = (each.reshape(samples, -1).astype(float) for each in (scores, labels))
    return _above_chance(((outputs - outputs.mean(0)) * (targets - targets.mean(0))).sum(1))


def unrelated(rows: Rows, unseen: int) -> Finding:
    return LABEL_NOISE.finding(
        f"Over {len(rows.distinct):,} training samples, no column of {rows.main.name} correlates with the label beyond "
        f"chance, and similar inputs share a label no more than random ones. On {unseen:,} samples the trained "
        "model's outputs are unrelated to the labels too.",
        samples=len(rows.distinct),
    )


def _encoded(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind == "f":
        return standardised(ranks(labels)[:, None])
    classes, counts = np.unique(labels, return_counts=True)
    return standardised(labels[:, None] == classes[np.argsort(-counts)[:MAX_CLASSES]])


def _views(part: Part, chosen: np.ndarray) -> Iterator[np.ndarray]:
    """The values; and, for patterns that move about, their sizes, their histogram and their spectrum."""
    flat = part.flat[chosen]
    yield flat
    if not part.is_float:
        yield from _token_views(flat)
        return
    yield np.abs(flat - flat.mean(0))
    yield np.sort(flat, 1)
    values = part.values[chosen]
    axes = [axis for axis in range(1, values.ndim) if values.shape[axis] >= 8]
    if axes:
        yield np.abs(np.fft.rfftn(values, axes=axes)).reshape(len(values), -1)


def _token_views(flat: np.ndarray) -> Iterator[np.ndarray]:
    """Ids have no size. Of the commonest: how often each comes, how early, and which stands in each first place."""
    tokens, counts = np.unique(flat, return_counts=True)
    tokens = tokens[np.argsort(-counts)[:128]]
    yield np.stack([(flat == token).sum(1) for token in tokens], 1)
    yield np.stack([(flat == token).argmax(1) for token in tokens], 1)
    yield (flat[:, :32, None] == tokens[:16]).reshape(len(flat), -1).astype(np.float32)


def _neighbours_agree(table: np.ndarray, labels: np.ndarray) -> bool:
    table, targets = standardised(table), _encoded(labels)
    distances = squared_distances(table, table)
    np.fill_diagonal(distances, np.inf)
    nearest = np.argpartition(distances, NEIGHBOURS, 1)[:, :NEIGHBOURS]
    pairs = np.unique(np.sort([np.arange(nearest.size) // NEIGHBOURS, nearest.ravel()], 0).T @ [len(table), 1])
    return _above_chance((targets[pairs // len(table)] * targets[pairs % len(table)]).sum(1))


def _above_chance(agreement: np.ndarray) -> bool:
    return bool(agreement.sum() > -NormalDist().inv_cdf(DOUBT) * np.linalg.norm(agreement))
