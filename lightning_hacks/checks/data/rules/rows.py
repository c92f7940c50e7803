"""A bounded sample of one split, as the audit's rules read it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

CONTINUOUS = 16  # distinct values; a code, a rating or a flag has fewer
FAR_APART = 4  # coordinates; neighbours in a discrete space differ in 1, or in 2 when it is one-hot
FAR_SHARE = 0.4  # of the coordinates in which two random samples differ; a shape moved by a pixel changes a quarter
VERY_FAR = 64  # coordinates that are enough whatever their share


@dataclass
class Part:
    """One input tensor, a row for each sample."""

    name: str
    values: np.ndarray
    """[samples, ...], thinned along each axis and padded with zeros."""
    axes: list[np.ndarray]
    """For each axis after the first, the original indices that were kept."""
    is_float: bool

    @property
    def is_image(self) -> bool:
        shape = self.values.shape[1:]
        return len(shape) >= 3 or (len(shape) == 2 and self.is_float and shape[0] == shape[1] >= 8)

    @property
    def flat(self) -> np.ndarray:
        return self.values.reshape(len(self.values), -1)

    def position(self, column: int) -> list[int]:
        """Where a column of `flat` lies in the sample."""
        return [int(kept[index]) for kept, index in zip(self.axes, np.unravel_index(column, self.values.shape[1:]))]


@dataclass
class Rows:
    """Samples in the order in which they were served, all from one epoch."""

    parts: list[Part]
    batch: np.ndarray
    """The index of each sample's batch."""
    labels: np.ndarray | None = None
    """One for each sample: integers for classes, floats for values."""
    coverage: float = 1.0
    """The share of the epoch that this is."""
    batch_size: int = 1
    """The mean size of the batches, of which only the first rows may be here."""

    def __len__(self) -> int:
        return len(self.batch)

    @property
    def main(self) -> Part:
        return max(self.parts, key=lambda part: (part.is_float, part.values.size))

    @property
    def classes(self) -> np.ndarray | None:
        return self.labels if self.labels is not None and self.labels.dtype.kind == "i" else None

    @property
    def sliding(self) -> bool:
        """Whether each sample is close to the one before, as successive windows of a series are."""
        table = some_columns(self.main.flat, 256).astype(float)
        return bool(np.diff(table, axis=0).var(0).sum() < 0.7 * table.var(0).sum())  # unrelated samples give 2

    @cached_property
    def table(self) -> np.ndarray:
        return np.concatenate([part.flat for part in self.parts], 1) if len(self.parts) > 1 else self.parts[0].flat

    @cached_property
    def keys(self) -> np.ndarray:
        """A 64-bit hash of each sample. Zeros add nothing to it, so it does not depend on the padding."""
        keys = np.zeros(len(self), np.uint64)
        for seed, part in enumerate(self.parts):
            weights = np.ones((), np.uint64)
            for axis, size in enumerate(part.values.shape[1:]):
                weights = np.multiply.outer(weights, odd_numbers(size, 8 * seed + axis))
            keys += np.einsum("ij,j->i", bits(part.flat), weights.ravel())
        return keys

    @cached_property
    def distinct(self) -> np.ndarray:
        """The first of each set of equal samples."""
        return np.sort(np.unique(self.keys, return_index=True)[1])

    @cached_property
    def blank(self) -> np.ndarray:
        """Which samples hold a single value throughout, as padding and empty inputs do."""
        return (self.table == self.table[:, :1]).all(1) & (self.table.shape[1] > 1)

    def place(self, index: int) -> str:
        batch = self.batch[index]
        return f"row {(self.batch[:index] == batch).sum()} of batch {batch}"

    def isolated(self, chosen: np.ndarray) -> bool:
        """Whether these samples typically lie far from every other, so that chance would not produce them twice."""
        others = self.table[self.distinct]
        needed = max(2, min(FAR_APART, others.shape[1]))
        gaps = [(others != row).sum(1) for row in self.table[spaced(chosen, 15)]]
        nearest = np.median([gap[gap > 0].min(initial=others.shape[1]) for gap in gaps])
        return bool(nearest >= max(needed, min(FAR_SHARE * np.median(gaps), VERY_FAR)))


def bits(values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)  # adding 0 turns -0 into 0


def odd_numbers(count: int, seed: int = 0) -> np.ndarray:
    """Random hash weights, of which the first are the same whatever the count."""
    return np.random.PCG64(seed).random_raw(count) | np.uint64(1)


def spaced(items: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of `items`, evenly spaced."""
    return items[:: max(1, -(-len(items) // count))]


def some_columns(table: np.ndarray, count: int) -> np.ndarray:
    """At most `count` columns, the same ones for tables of one width."""
    if table.shape[1] <= count:
        return table
    return table[:, np.sort(np.random.default_rng(0).choice(table.shape[1], count, replace=False))]


def standardised(table: np.ndarray) -> np.ndarray:
    """The columns that vary, with mean 0 and variance 1."""
    table = table[:, (table != table[:1]).any(0)].astype(float)
    table -= table.mean(0)
    return (table / table.std(0)).astype(np.float32)


def levels(table: np.ndarray) -> np.ndarray:
    """The number of distinct values in each column."""
    return 1 + (np.diff(np.sort(table, 0), axis=0) != 0).sum(0)


def ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, side="right")) / 2


def squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.maximum((first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * first @ second.T, 0)
