"""The values that meet the model's first weights: their size, their columns, and whether they hold anything."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_hacks.core.findings import Finding, Rule, Verdict
from lightning_hacks.core.symptoms import STALLED, STRAINED, UNSTABLE

INPUT_RANGE = Rule(
    code="input-range",
    severity="error",
    detects="Inputs that reach the first layer far larger or smaller than 1, such as pixels left at 0-255.",
    why="Initial weights and default learning rates assume inputs of about unit size.",
    fix="Standardise them with the training set's mean and standard deviation.",
    caveat="A pretrained model may expect raw values. Inputs that go straight into a norm layer are not judged.",
    explains=(*STRAINED, *STALLED, *UNSTABLE),
)
FEATURE_SCALE = Rule(
    code="feature-scale",
    severity="warning",
    detects="Columns or channels of one input whose sizes differ by orders of magnitude.",
    why="The largest columns drown the rest, and no one learning rate suits both.",
    fix="Standardise each column with the training set's mean and standard deviation.",
    caveat="The sizes may be a deliberate weighting. Sparse columns are not compared.",
    explains=("input-range", *INPUT_RANGE.explains),
)
INPUT_SATURATED = Rule(
    code="input-saturated",
    severity="warning",
    detects="Inputs that were clamped or cast until many values sit on the bound.",
    why="Whatever varied beyond the bound is lost before the model sees it.",
    fix="Scale by the data's true range before any clamp, and cast to float before dividing.",
    caveat="A white background with faint ink looks the same. Binary inputs and a pile of zeros are left alone.",
    explains=("dead-units", "label-noise", "split-leak", *STALLED),
)
INPUT_CONSTANT = Rule(
    code="input-constant",
    severity="error",
    detects="Inputs that are the same for every sample. A few constant columns are only noted.",
    why="The model can learn nothing but the average target.",
    fix="Look at one sample from the dataset: a buffer that is never filled or a failed decoder is the usual cause.",
    caveat="A constant input beside others that vary, such as node features of 1, passes unless it is an image.",
    explains=("label-noise", "split-leak", "class-imbalance", *STRAINED, *STALLED),
)
RULES = (INPUT_RANGE, FEATURE_SCALE, INPUT_SATURATED, INPUT_CONSTANT)

LARGE = 15.0  # root mean square; standardised data has 1, counts and log spectra stay under 10, raw pixels exceed 50
TINY = 0.01  # pixels divided by 255 twice stay under 0.004; quiet audio peaks above 0.02
UNEVEN = 30.0  # largest column over smallest; the dense pixels of an image differ by under 10
DWARFED = 500.0  # the same ratio where no column is large, so that only the small ones suffer
DENSE = 0.25  # the share of a column that must differ from its median for the column to have a size
PILE = 0.3  # the share of values on a bound; MNIST has under 10% at full ink
LEVELS = 16  # distinct values between the bounds; fewer make a rating or a code, whose ends are common by nature
BLANK, BLANK_COLOUR = 0.5, 0.15  # shares of images; a mask is often empty, and a picture in three colours is not
ENOUGH = 8  # samples; this many alike are no coincidence in a dense input


@dataclass
class Arrival:
    """Samples as they meet one layer."""

    layer: str
    source: str
    values: np.ndarray
    """Finite floats [samples, positions, columns], thinned. A convolution's channels are its columns."""
    stride: int
    """Of a very wide input, only every so many columns are kept."""
    op: str
    is_float: bool
    is_image: bool
    reshaped: bool
    """Whether the step made these columns, so that they are not the batch's own."""
    beside_varying: bool
    """Whether another tensor that reaches the model differs between samples."""

    @property
    def scale_matters(self) -> bool:
        return self.is_float and "norm" not in self.op and self.op not in ("mul", "div", "truediv")

    @property
    def unit(self) -> str:
        return "channel" if self.op.startswith("conv") else "column"


def judge_inputs(arrivals: Sequence[Arrival]) -> Iterator[Verdict]:
    all_zero = not any(each.values.any() for each in arrivals)  # featureless graphs get ones, never zeros
    for arrival in arrivals:
        if len(arrival.values) >= ENOUGH:
            yield _constant(arrival, all_zero) or INPUT_CONSTANT.passed()
        if not arrival.is_float:
            yield from (rule.skipped("the inputs are indices") for rule in RULES[:3])
            continue
        if len(arrival.values) >= ENOUGH:
            yield _clamped(arrival) or _blanked(arrival) or INPUT_SATURATED.passed()
        yield (arrival.scale_matters and _range(arrival)) or INPUT_RANGE.passed()
        if arrival.values[..., 0].size >= ENOUGH:
            yield (arrival.scale_matters and _uneven(arrival)) or FEATURE_SCALE.passed()


def is_dense(values: np.ndarray) -> np.ndarray:
    """Which columns of [samples, positions, columns] vary in many samples, and not just in a few."""
    return (values != np.median(values, (0, 1))).mean((0, 1)) >= DENSE


def _range(arrival: Arrival) -> Finding | None:
    values = arrival.values.astype(float)
    low, high, mean, std = values.min(), values.max(), values.mean(), values.std()
    widest = np.ptp(values, axis=(0, 1)).max()
    large = np.hypot(mean, std) > LARGE
    tiny = 0 < widest < (TINY if mean**2 < TINY else 2 * TINY) and len(values) >= ENOUGH
    tiny = tiny and (arrival.is_image or not arrival.beside_varying)  # a small side input does little harm
    if not (large or tiny):
        return None
    fix = "They look scaled twice: divide once, or standardise them." if tiny and not large else None
    if large and low >= 0 and 127 < high <= 255 and arrival.is_image:
        fix = "Divide by 255, or standardise them."
    return INPUT_RANGE.finding(
        f"Values of {arrival.source} reach {arrival.layer} in [{low:.4g}, {high:.4g}] (mean {mean:.3g}, "
        f"std {std:.3g}), where a mean near 0 and a spread near 1 are expected.",
        subject=arrival.layer,
        fix=fix,
        min=low,
        max=high,
        mean=mean,
        std=std,
    )


def _uneven(arrival: Arrival) -> Finding | None:
    table = arrival.values.reshape(-1, arrival.values.shape[-1])
    dense = np.flatnonzero(is_dense(arrival.values))
    if len(dense) < 2 or (arrival.is_image and arrival.unit == "column"):
        return None
    sizes = np.abs(table[:, dense]).mean(0, dtype=float)
    ratio = sizes.max() / sizes.min()
    is_table = not arrival.reshaped and table.shape[1] < 64  # spectra and flattened images fade to nothing by nature
    if not (ratio >= UNEVEN if sizes.max() > LARGE else ratio >= DWARFED and is_table):
        return None
    largest, smallest = (dense[[sizes.argmax(), sizes.argmin()]] * arrival.stride).tolist()
    return FEATURE_SCALE.finding(
        f"As {arrival.source} reaches {arrival.layer}, {arrival.unit} {largest} has a typical size of "
        f"{sizes.max():.3g} and {arrival.unit} {smallest} of {sizes.min():.3g}: {ratio:,.0f} times apart, where all "
        "should be near 1.",
        subject=arrival.layer,
        largest=largest,
        smallest=smallest,
        ratio=ratio,
    )


def _clamped(arrival: Arrival) -> Finding | None:
    """A clamp cuts through the distribution, so values crowd up to the bound. Ink lies far from its background."""
    values = arrival.values
    if not arrival.is_image or arrival.unit == "channel":  # masks and one-hot columns are all bounds by design
        between = (values > values.min((0, 1))) & (values < values.max((0, 1)))
        values = values[..., between.any((0, 1))]
    if not values.size:
        return None
    low, high = values.min(), values.max()
    rest = values[(values > low) & (values < high)]
    top, bottom = (values == high).mean(), (values == low).mean()
    if high == 0 or len(np.unique(rest)) < LEVELS:
        return None
    crowded = (rest > high - 0.1 * (high - low)).mean() >= 0.07  # an even spread would put 10% there
    one_sided = top >= PILE and bottom < 0.02 and crowded
    two_sided = top >= (PILE if low == 0 else PILE / 2) and 0.4 <= bottom / top <= 2.5
    if not (one_sided or two_sided):
        return None
    share, bounds = (top, f"{high:.4g}") if one_sided else (top + bottom, f"{low:.4g} or {high:.4g}")
    return INPUT_SATURATED.finding(
        f"{share:.1%} of the values of {arrival.source} are exactly {bounds} as they reach {arrival.layer}, and the "
        "rest run right up to that bound. Unclipped data has a few percent there at most.",
        subject=arrival.layer,
        share=share,
        min=low,
        max=high,
    )


def _blanked(arrival: Arrival) -> Finding | None:
    """Fractions cast to integers leave many images blank, and a stray 1 in the others."""
    values = arrival.values
    blank = (np.ptp(values, axis=(1, 2)) == 0).mean()
    usual = BLANK_COLOUR if arrival.unit == "channel" and values.shape[-1] == 3 else BLANK
    if not arrival.is_image or arrival.beside_varying or not usual <= blank < 1 or len(np.unique(values)) >= LEVELS:
        return None
    return INPUT_SATURATED.finding(
        f"{blank:.0%} of the images in {arrival.source} hold a single value as they reach {arrival.layer}, and all "
        f"together hold {len(np.unique(values))} distinct values, where hundreds are expected.",
        subject=arrival.layer,
        fix="Look for fractions that are cast to an integer type or stored in an integer array, and keep them float.",
        share=blank,
    )


def _constant(arrival: Arrival, all_zero: bool) -> Finding | None:
    values = arrival.values
    still = np.flatnonzero((values == values[0]).all((0, 1)))
    if len(still) == values.shape[-1]:
        # A sparse or narrow input repeats itself by chance for much longer than an image does.
        alone = not arrival.beside_varying or (all_zero and arrival.is_float)
        sure = alone and (values[0].size >= 4 or len(values) >= 8 * ENOUGH)
        if not (sure or (arrival.is_image and np.ptp(values) == 0)):
            return None
        held = f"nothing but {values.flat[0]:.4g}" if np.ptp(values) == 0 else "the same values"
        return INPUT_CONSTANT.finding(
            f"All {len(values)} samples of {arrival.source} hold {held} as they reach {arrival.layer}, where each "
            "should differ.",
            subject=arrival.layer,
            samples=len(values),
        )
    if (
        0 < len(still) <= 3
        and arrival.stride == 1
        and len(values) >= 8 * ENOUGH
        and (arrival.unit == "channel" or not arrival.is_image)
    ):
        return INPUT_CONSTANT.finding(
            f"In {arrival.source}, {arrival.unit} {', '.join(map(str, still))} was constant in {len(values)} samples.",
            subject=arrival.layer,
            severity="info",
            fix="If it should vary, check how it is filled.",
            columns=still,
        )
    return None
