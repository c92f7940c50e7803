"""Arithmetic on tables of [samples, columns]."""

from typing import Any

import numpy as np

COLUMNS = 256  # that a costly test reads, which bounds its time and memory


def spaced(items: Any, count: int) -> Any:
    """At most `count` of an array or a range, evenly spaced."""
    return items[:: max(1, -(-len(items) // count))]


def some_columns(table: np.ndarray, count: int = COLUMNS) -> np.ndarray:
    """At most `count` columns, the same ones for tables of one width."""
    if table.shape[-1] <= count:
        return table
    return table[..., np.sort(np.random.default_rng(0).choice(table.shape[-1], count, replace=False))]


def standardised(table: np.ndarray) -> np.ndarray:
    """The columns that vary, with mean 0 and variance 1."""
    table = table[:, (table != table[:1]).any(0)].astype(float)
    table -= table.mean(0)
    return np.divide(table, table.std(0), out=table).astype(np.float32)


def squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.maximum((first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * first @ second.T, 0)
