"""What fine-tuning does to the old task, and to the parts that were meant to stay as they were."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from lightning_hacks.analysis.scoring.score import Score
from lightning_hacks.core.findings import Rule, Verdict
from lightning_hacks.core.intervals import Scale, difference
from lightning_hacks.core.wording import listed

# Forgetting that is not there is called in at most 5% of runs: half of that at the end, half over the earlier looks.
TAIL = 0.025
POINTS = 0.01  # the default tolerance for a rate: one point
SHARE = 0.05  # and for any other metric: this share of where it started
MOVED = 1e-5  # a relative change above float32's rounding, which averaging equal weights leaves behind

FORGETTING = Rule(
    code="forgetting",
    severity="warning",
    detects="The score on the old task is worse than when fine-tuning began, beyond noise and the tolerance.",
    why="Training on the new task overwrites what the model knew, and the new task's metrics do not show it.",
    fix="Freeze the early layers, lower the learning rate, stop earlier, or replay old data beside the new.",
    caveat="It is harmless if the old task no longer matters.",
)
FROZEN_DRIFT = Rule(
    code="frozen-drift",
    severity="warning",
    detects="A frozen layer still changes: through its running statistics, or through a gradient left from before.",
    why="The part that was meant to be kept computes something else, and the layers after it chase a moving input.",
    fix="Put frozen norm layers in eval mode: requires_grad=False does not stop their running statistics.",
    caveat="Letting BatchNorm statistics adapt to a new domain can be deliberate.",
)


def forgetting(before: Score, now: Score, scale: Scale, tolerance: float | None, tail: float) -> list[Verdict]:
    start, end = before.level.value, now.level.value
    fall = scale.sign * (end - start)
    if tolerance is None:
        tolerance = POINTS if scale.percent else SHARE * abs(start)
    if fall <= tolerance:
        return [FORGETTING.resolved(), FORGETTING.passed()]
    if not _is_worse(before, now, scale.sign, tail):
        return [
            FORGETTING.skipped(f"a fall of {scale.show_gap(fall)} is within noise; the old task needs more examples")
        ]
    message = (
        f"The {scale.name} on the old task went from {scale.show(start)} to {scale.show(end)}, "
        f"on the same {now.level.size:,} examples."
    )
    return [FORGETTING.finding(message, before=start, now=end)]


def _is_worse(before: Score, now: Score, sign: int, tail: float) -> bool:
    """McNemar's statistic, which holds for any paired changes. A resume on other ranks can break the pairing."""
    from scipy.special import ndtri

    if not np.array_equal(before.parts[:, 1], now.parts[:, 1]):
        lower, upper = (before.level, now.level)[::sign]
        return difference(lower, upper, tail)[0] > 0
    changes = sign * (now.parts[:, 0] - before.parts[:, 0])
    correction = np.abs(changes[changes != 0]).min(initial=np.inf)  # for continuity: 1 when counting errors
    return bool(changes.sum() - correction > -ndtri(tail) * np.linalg.norm(changes))


def frozen_drift(statistics: Sequence[str], weights: Sequence[str]) -> list[Verdict]:
    """Given the frozen layers whose running statistics moved, and those whose weights an optimizer moved."""
    if weights:
        message = (
            f"The weights of {listed(weights)} are frozen, but the optimizer still moves them with an old gradient."
        )
        fix = "Set .grad = None when you freeze a parameter, or call zero_grad(set_to_none=True)."
        return [FROZEN_DRIFT.finding(message, subject=_parent(weights), fix=fix, layers=list(weights))]
    if statistics:
        message = f"The running statistics of {listed(statistics)} still change, although the weights there are frozen."
        return [FROZEN_DRIFT.finding(message, subject=_parent(statistics), layers=list(statistics))]
    return [FROZEN_DRIFT.passed()]


def _parent(layers: Sequence[str]) -> str | None:
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*(layer.split(".") for layer in layers)))
    return ".".join(names[0] for names in shared) or None


def summary(old_task: Mapping[str, Any] | None, drift: Sequence[Mapping[str, Any]]) -> str:
    lines = []
    if old_task:
        before, now = (Scale(percent=old_task["percent"]).show(old_task[key]) for key in ("before", "now"))
        lines.append(f"Old task: {old_task['metric']} {before} at the start, {now} at step {old_task['step']}.")
    if moved := sorted((each for each in drift if each["drift"]), key=lambda each: -each["drift"]):
        most = ", ".join(f"{each['name']} {each['drift']:.1%}" for each in moved[:3])
        lines.append(f"Drift from the starting weights: {len(moved)} of {len(drift)} layers moved, most of all {most}.")
    return "\n".join(lines)
