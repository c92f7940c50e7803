"""The labels alone: their balance and their order."""

import math

import numpy as np

from lightning_hacks.core.findings import Rule, Verdict
from lightning_hacks.core.symptoms import STALLED, UNSTABLE

CLASS_IMBALANCE = Rule(
    code="class-imbalance",
    severity="warning",
    detects="A model that does little more than guess the commonest class. What that guess scores is always noted.",
    why="Accuracy looks high while the rare classes, usually the ones that matter, are missed.",
    fix="Weight the loss or sample the classes evenly, and watch recall or balanced accuracy.",
    caveat="It reads the default decision threshold, so a model that is used for its ranking may be fine.",
    explains=STALLED,
)
LABEL_ORDER = Rule(
    code="label-order",
    severity="warning",
    detects="Training samples that arrive sorted or grouped by label.",
    why="Each stretch of batches overwrites what the last one taught, and the model ends biased to the final class.",
    fix="Pass shuffle=True to the training DataLoader, or shuffle the stream through a large buffer.",
    caveat="A curriculum or a continual-learning schedule is ordered on purpose.",
    explains=("overfitting", "update-ratio", *UNSTABLE, "class-imbalance", *STALLED),
)

LOPSIDED = (0.85, 0.7)  # for two classes and for more: the majority's share that passes for a good accuracy
LOW_RECALL = 0.25  # the model then removes at most a quarter of the errors of always guessing
RECALL_DOUBT = 0.035  # the chance of so few hits from a model that finds half of the rare samples
FEW_CHANGES = 0.2  # of the changes of label that a shuffle gives; from 10 expected, chance gives this under 1 in 1,000
EXPECTED_CHANGES = 10
LONG_RUN = 16  # samples; samplers for metric learning put up to 8 of a class side by side


def majority(counts: dict[int, int]) -> tuple[int, float]:
    label = max(counts, key=counts.__getitem__)
    return label, counts[label] / sum(counts.values())


def is_lopsided(counts: dict[int, int]) -> bool:
    return majority(counts)[1] >= LOPSIDED[len(counts) > 2]


def note_baseline(counts: dict[int, int]) -> Verdict:
    label, share = majority(counts)
    return CLASS_IMBALANCE.finding(
        f"Always guessing class {label} would score {share:.1%} on the {sum(counts.values()):,} training labels seen.",
        severity="info",
        fix="Read accuracy against that.",
        majority=label,
        baseline=share,
    )


def judge_recall(counts: dict[int, int], labels: np.ndarray, predicted: np.ndarray) -> Verdict | None:
    """The warning or its end, or None where too few rare samples were seen to tell."""
    label, share = majority(counts)
    rare = labels != label
    total, found = int(rare.sum()), int((predicted[rare] != label).sum())
    if found > LOW_RECALL * total:
        return CLASS_IMBALANCE.resolved()
    if total < 40 and sum(math.comb(total, hits) for hits in range(found + 1)) / 2**total > RECALL_DOUBT:
        return None
    accuracy, baseline = (labels == predicted).mean(), 1 - rare.mean()
    return CLASS_IMBALANCE.finding(
        f"Class {label} is {share:.1%} of the training labels. On {len(labels):,} labels, always guessing it would "
        f"score {baseline:.1%} and the model scores {accuracy:.1%}: it answers {label} for {total - found:,} of the "
        f"{total:,} that belong to other classes.",
        majority=label,
        baseline=share,
        accuracy=accuracy,
        recall=found / total,
    )


def judge_order(labels: np.ndarray, batch_size: int, whole: bool) -> Verdict | None:
    """None while the labels are too few or too alike to tell. A steady rise counts only once the sample is `whole`."""
    shares = np.unique(labels, return_counts=True)[1] / max(len(labels), 1)
    expected = (len(labels) - 1) * (1 - (shares**2).sum())
    if expected < EXPECTED_CHANGES or len(labels) < 4 * batch_size:
        return None
    moves = np.diff(labels)
    moves = moves[moves != 0]
    one_way = max((moves > 0).mean(), (moves < 0).mean()) >= 0.98
    grouped = len(moves) <= FEW_CHANGES * expected and len(labels) / (len(moves) + 1) >= max(LONG_RUN, batch_size * 0.9)
    # Labels that count up one at a time and start over, as `i % classes` does, mix every batch perfectly.
    counting = labels.dtype.kind == "i" and len(moves) > 0.6 * len(labels)
    is_sorted = whole and one_way and len(moves) >= 20 and not counting
    if grouped:
        seen = f"come in {len(moves) + 1:,} runs of one class, where a shuffle would give about {expected + 1:,.0f}"
    elif is_sorted:
        seen = f"run in order from {labels[0]:.4g} to {labels[-1]:.4g}, where a shuffle would mix them"
    else:
        return LABEL_ORDER.passed()
    return LABEL_ORDER.finding(
        f"{len(labels):,} successive training labels {seen}.", changes=len(moves), expected_changes=expected
    )
