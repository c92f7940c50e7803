"""Whether a generator's samples have become alike."""

import numpy as np

from lightning_hacks.findings import Rule, Verdict

COLLAPSED_OUTPUTS = Rule(
    code="collapsed-outputs",
    severity="warning",
    detects="The samples from `generate` keep under a fifth of the variety of the training data or, where those "
    "cannot be compared, of the variety that they had earlier.",
    why="The generator covers a few modes of the data and drops the rest, and its loss need not show it.",
    fix="In a GAN, lower the generator's learning rate or regularise the critic. In a VAE, anneal the KL weight. "
    "An earlier checkpoint may still have the variety.",
    caveat="A `generate` that asks for near-copies, such as one class or a short interpolation, has little variety "
    "by design. So has a generator that has barely been trained.",
)
COLLAPSED = 0.2  # of the reference; small healthy GANs on digits and on point clouds stay above 0.3
LEARNED = 0.5  # of the data's variety; an untrained generator is below this, and has nothing to lose yet
FEWEST = 4  # samples; the median of fewer distances is a single pair
SETTLING = 200  # steps; at first a GAN's generator heads for the mean of the data, and then spreads out again
PATTERN = 16  # values in a sample, from which on it has a contrast of its own that can serve as the unit


def variety(samples: np.ndarray) -> float:
    """The median distance from a sample to its nearest neighbour, which falls too when a few modes are left.

    For text and token ids it is the share of samples that are not repeats.
    """
    rows = samples.reshape(len(samples), -1)
    if rows.dtype.kind == "O" or (rows.dtype.kind == "i" and samples.ndim == 2):
        return (len(set(map(tuple, rows.tolist()))) - 1) / (len(rows) - 1)
    rows = rows[:, :: max(1, rows.shape[1] // 4096) | 1].astype(np.float64)
    unit = rows.std() if rows.shape[1] >= PATTERN else 1.0
    rows -= rows.mean(0)
    lengths = np.square(rows).sum(1)
    squares = lengths[:, None] + lengths - 2 * rows @ rows.T
    np.fill_diagonal(squares, np.inf)
    return float(np.sqrt(np.median(squares.min(1)).clip(0) / rows.shape[1]) / unit) if unit else 0.0


class VarietyWatch:
    """Judges each set of generated samples against real ones and against the best set so far."""

    def __init__(self) -> None:
        self._best, self._best_step = 0.0, 0

    def judge(self, made: np.ndarray, real: np.ndarray | None, step: int, *, last: bool) -> list[Verdict]:
        if len(made) < FEWEST:
            return [COLLAPSED_OUTPUTS.skipped(f"generate returned fewer than {FEWEST} samples")]
        if made.dtype.kind == "f" and not np.isfinite(made).all():
            return [COLLAPSED_OUTPUTS.skipped("the generated samples are not finite")]
        if step < SETTLING:
            return [COLLAPSED_OUTPUTS.skipped(f"it needs {SETTLING} steps")]
        count = 0 if real is None else min(len(made), len(real))  # neighbours are nearer in a larger set
        usual = variety(real[:count]) if real is not None and count >= FEWEST else 0.0
        now = variety(made[:count]) / usual if usual > 0 else variety(made)
        if now > self._best:
            self._best, self._best_step = now, step
        if usual > 0:
            share, reference, telling = now, "the training data", last or self._best >= LEARNED
        elif self._best > 0:
            share, reference, telling = now / self._best, f"those at step {self._best_step}", step > self._best_step
        else:
            share, reference, telling = 0.0, "distinct samples", last
        if share < COLLAPSED and telling:
            message = (
                f"The {len(made)} generated samples are near-copies, with {share:.0%} of the variety of {reference}."
            )
            return [COLLAPSED_OUTPUTS.finding(message, step=step, variety=share)]
        if share < COLLAPSED:
            return [COLLAPSED_OUTPUTS.skipped("the generator has not learned any variety yet")]
        return [COLLAPSED_OUTPUTS.passed(), COLLAPSED_OUTPUTS.resolved(step=step)]
