"""A loss that goes up: for good, or for a moment."""

import math
from dataclasses import replace

import numpy as np

from lightning_hacks.findings import Finding, Rule
from lightning_hacks.rules.curves import stats
from lightning_hacks.rules.curves.context import Context, Episode
from lightning_hacks.rules.curves.summary import FIRST, LR, MEAN, RATE, STEP, VALUE, Curve, batch_of, place

DIVERGENCE = Rule(
    code="divergence",
    severity="warning",
    detects="A training loss that stays far above where it began, or has given back much of what it gained.",
    why="The steps are too large for the loss surface, and the model is unlearning. It seldom recovers in full.",
    fix="Go back to a checkpoint from before the rise, and lower the learning rate, lengthen the warm-up or clip "
    "gradients.",
    caveat="A curriculum, or a loss term whose weight is ramped up, raises the loss on purpose.",
    explains=("loss-spike", "plateau", "at-chance"),
)

LOSS_SPIKE = Rule(
    code="loss-spike",
    severity="warning",
    detects="A jump in the training loss, far beyond the worst of its usual batch noise, from which it comes back.",
    why="A corrupt batch or an unstable update throws the weights off, and the next one may not be survived.",
    fix="Look at the batch of that step for corrupt samples. If it is sound, clip gradients, or lower the learning "
    "rate or Adam's beta2.",
    caveat="One rare, hard and valid batch looks the same. Spikes among the first 16 points are not seen.",
)

MIN_POINTS = 16  # a blow-up in the first few steps often settles by itself
BLOWN_UP = 2  # times the first loss
BLOWN_UP_IN_A_GAME = 5  # a healthy generator's loss rises severalfold while its critic learns
RELAPSE, GIVEN_BACK = 1.3, 1 / 3  # times the best level, and the share of the whole fall that this undoes
FAR_RELAPSE, FAR_GIVEN_BACK = 5, 0.05  # the same for a loss that had fallen by orders of magnitude
BEYOND_NOISE = 5  # standard deviations; the best of 16 levels is about two below their mean

GROUP = 8  # points whose median is the baseline for the next ones
RECOVERY = 32  # points within which a spike is halfway back; a slower one shows at the next scale
SPIKE = 4  # times the usual worst excursion, in logarithms: even a power-law tail rarely gets there
LINGERING_SPIKE = 3  # the same for one that outlasts its batch, which batch noise does not
RECORD = 2  # times the largest other excursion that a one-point spike must be, so that a hard batch is none
MODEST, LONG_RECORD = math.log(1.3), 256  # a one-point jump under 30% needs this many points to be judged against
MIN_JUMP = 0.08  # of the level
MIN_UNDONE = 0.01  # of the whole fall, so that jitter around nothing is no spike
HUGE_JUMP = math.log(10)  # this much, to above the first loss, is a spike even if it comes every epoch
RESTART = 1.5  # a rise in the learning rate by this factor accounts for a rise in the loss


def divergence(curve: Curve, context: Context) -> Episode | None:
    means = curve.bins[MEAN]
    if curve.count < MIN_POINTS:
        return None
    width = max(4, len(means) // 16)
    levels = stats.row_medians(means[len(means) % width :].reshape(-1, width))
    held = max(2, len(levels) // 8)
    now, first, best = float(levels[-held:].min()), float(curve.opening[VALUE, 0]), float(levels.min())
    if now <= first and now - best <= (RELAPSE - 1) * best:
        return None
    if _has_blown_up(curve, context, first, now):
        low, whence = first, "it began with"
    elif not context.adversarial and _has_relapsed(curve, best, now, width):
        low, whence = best, "it had reached"
    else:
        return None
    halfway = math.sqrt(low * now) if low > 0 else (low + now) / 2
    below = np.flatnonzero(levels < halfway)
    since = int(curve.bins[FIRST, min(-1, (below[-1] + 1 - len(levels)) * width)] if len(below) else curve.start)
    message = (
        f"{context.name} has risen to {levels[-1]:.4g} from the {low:.4g} {whence}, and has been up since step {since}."
    )
    finding = DIVERGENCE.finding(message, subject=context.name, step=curve.now, since=since, level=levels[-1], low=low)
    return Episode(finding, since, min(halfway, low + abs(low) / 4))


def _has_blown_up(curve: Curve, context: Context, first: float, now: float) -> bool:
    """The first loss is one batch, so it must be low by more than batch noise."""
    factor = BLOWN_UP_IN_A_GAME if context.adversarial else BLOWN_UP
    if first <= 0 or now < factor * first:
        return False
    recent = curve.tails[0][VALUE]
    return _rise(curve, first, now) > 4 * stats.noise(curve.relative(recent)) and first < stats.quantile(
        recent[-64:], 0.05
    )


def _rise(curve: Curve, low: float, high: float) -> float:
    return float(np.ptp(curve.relative(np.array([low, high]))))


def _has_relapsed(curve: Curve, best: float, now: float, width: int) -> bool:
    rise, fall, means = now - best, curve.first - best, curve.bins[MEAN]
    unit = curve.unit(best)
    is_large = rise > max((RELAPSE - 1) * unit, GIVEN_BACK * fall) or rise > max(
        (FAR_RELAPSE - 1) * unit, FAR_GIVEN_BACK * fall
    )
    if curve.count < 2 * MIN_POINTS or not is_large or (now < curve.first and _was_restarted(curve.bins[RATE])):
        return False
    return _rise(curve, best, now) > BEYOND_NOISE * 1.25 * stats.noise(curve.relative(means)) / math.sqrt(width)


def _was_restarted(rates: np.ndarray) -> bool:
    """Whether the rate fell and then rose again."""
    fallen = np.flatnonzero(rates * RESTART < np.fmax.accumulate(rates))
    return len(fallen) > 0 and bool((rates[fallen[0] :] > RESTART * np.fmin.accumulate(rates[fallen[0] :])).any())


def spikes(curve: Curve, context: Context, scale: int, after: float) -> list[Finding]:
    """The spikes in one of the curve's tails that came later than the step `after`."""
    tail = curve.tails[scale]
    tail = tail[:, tail.shape[1] % GROUP :]
    if tail.shape[1] < 4 * GROUP:
        return []
    values, scaled = tail[VALUE], curve.relative(tail[VALUE])
    groups = np.sort(scaled.reshape(-1, GROUP))
    middles, peaks = groups[:, GROUP // 2], groups[:, -1]
    jumps, usual = peaks[2:] - middles[1:-1], np.sort(peaks - middles)
    typical, worst = usual[len(usual) // 2], usual[min(int(0.9 * len(usual)), len(usual) - 2)]
    huge, found = max(SPIKE * typical, HUGE_JUMP), []
    for group in np.flatnonzero(jumps > max(MIN_JUMP, min(LINGERING_SPIKE * worst, huge))) + 2:
        begin, jump = group * GROUP, jumps[group - 2]
        at = begin + int(values[begin : begin + GROUP].argmax())
        base, peak, later = stats.median(values[begin - GROUP : begin]), values[at], values[at : at + RECOVERY]
        if (
            tail[STEP, at] <= after
            or later.min() > (base + peak) / 2
            or peak - base < MIN_UNDONE * (curve.first - base)
        ):
            continue
        if np.count_nonzero(scaled[at - 2 : at + 3] - middles[group - 1] > max(worst, jump / 4)) >= 3:
            stands_out = jump > LINGERING_SPIKE * worst
        else:
            is_record = jump > max(SPIKE * worst, RECORD * usual[-2])
            stands_out = is_record and (jump > MODEST or len(values) >= LONG_RECORD)
        is_restart = tail[LR, at] > RESTART * tail[LR, begin - 2 * GROUP : at].min()
        if (stands_out or (jump > huge and peak > curve.first)) and not is_restart:
            found.append(_spike(context.name, tail[:, at], base, is_exact=scale == 0))
            after = tail[STEP, min(at + 2 * GROUP, len(values) - 1)]
    return found


def _spike(name: str, point: np.ndarray, base: float, is_exact: bool) -> Finding:
    step, peak = int(point[STEP]), point[VALUE]
    batch, where = (batch_of(point), f"at {place(point)}") if is_exact else (None, f"around step {step}")
    message = f"{name} jumped from {base:.4g} to {peak:.4g} {where}, and came back."
    return LOSS_SPIKE.finding(message, subject=name, step=step, batch=batch, peak=peak, baseline=base)


def recurring(first: Finding, count: int, latest: list[int]) -> Finding:
    """The finding of the first spike, with word of those after it."""
    more = f" It has spiked {count} times in all, last at step {latest[-1]}." if count > 1 else ""
    return replace(first, message=first.message + more, evidence=first.evidence | {"count": count, "steps": latest})
