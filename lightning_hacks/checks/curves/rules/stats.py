"""Small robust estimates that the curve rules share. They run on every block, so they avoid NumPy's slow wrappers."""

import math
from typing import NamedTuple

import numpy as np

MAD_TO_SIGMA = 1.4826  # for normal noise
MEDIAN_ERROR = 1.25  # the standard error of a median over that of a mean, for normal noise: the root of pi / 2
OUTLIER = 4  # standard deviations at which a value is clipped before a fit
GROUPS = 12  # means of a stretch whose scatter gives the error of its slope, also when the noise is correlated


def quantile(values: np.ndarray, share: float) -> float:
    return float(np.sort(values)[round(share * (len(values) - 1))])


def median(values: np.ndarray) -> float:
    ordered = np.sort(values)
    return float(ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def row_medians(rows: np.ndarray) -> np.ndarray:
    ordered, width = np.sort(rows), rows.shape[1]
    return (ordered[:, (width - 1) // 2] + ordered[:, width // 2]) / 2


def noise(values: np.ndarray) -> float:
    """The standard deviation of point-to-point noise, whatever the trend."""
    bends = values[2:] - 2 * values[1:-1] + values[:-2]
    return MAD_TO_SIGMA * median(np.abs(bends)) / math.sqrt(6)


def roughness(values: np.ndarray) -> float:
    """Like `noise`, but with the full weight of heavy tails."""
    bends = values[2:] - 2 * values[1:-1] + values[:-2]
    return math.sqrt(bends @ bends / len(bends) / 6)


def detrended(values: np.ndarray) -> np.ndarray:
    """What is left after the best parabola."""
    x = np.arange(len(values)) - (len(values) - 1) / 2
    bend = x * x - (len(x) ** 2 - 1) / 12
    return values - values.sum() / len(x) - x * (x @ values / (x @ x)) - bend * (bend @ values / (bend @ bend))


class Slope(NamedTuple):
    level: float
    gain: float
    """How much the curve falls each time the run doubles in length."""
    error: float
    """The standard error of the gain."""


def slope(age: np.ndarray, values: np.ndarray) -> Slope:
    """Fit a line against the logarithm of the run's age, on which most learning curves are nearly straight."""
    middle = median(values)
    headroom = OUTLIER * MAD_TO_SIGMA * median(np.abs(values - middle))
    size = max(1, len(values) // GROUPS)
    groups = len(values) // size
    both = np.array([np.log2(age), np.minimum(values, middle + headroom)])[:, -groups * size :]
    x, y = both.reshape(2, groups, size).sum(2) / size
    level = y.sum() / groups
    x, y = x - x.sum() / groups, y - level
    if not (spread := x @ x):
        return Slope(level, 0.0, math.inf)
    gain = -(x @ y) / spread
    rest = y + gain * x
    return Slope(level, gain, math.sqrt(rest @ rest / max(1, groups - 2) / spread))
