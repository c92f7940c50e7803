"""The losses of each step, kept on their device until a window closes."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_hacks.watch import compat
from lightning_hacks.watch.arrays import on_one_device
from lightning_hacks.watch.recording import Recording

_PREFIX = "training_step."


class LossWindow:
    """References to losses and learning rates. Nothing is read before `drain`."""

    def __init__(self) -> None:
        self.rows: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        """By name: the batch's number in the run, its step, its index in the epoch, a factor, the loss, the rate."""

    def drain(self) -> dict[str, np.ndarray]:
        """By name, the rows: number, step, loss, learning rate, batch index. One transfer for each device."""
        taken, self.rows = {name: list(zip(*rows)) for name, rows in self.rows.items()}, defaultdict(list)
        columns = [column for each in taken.values() for column in each[4:]]
        numbers = iter(_to_host(columns))
        return {
            name: np.array([number, step, next(numbers) * factor, next(numbers), batch], dtype=float)
            for name, (number, step, batch, factor, *_) in taken.items()
        }


def _to_host(columns: list[tuple[Any, ...]]) -> list[np.ndarray]:
    """Each column holds scalar tensors, as a rule on one device, or plain numbers."""
    by_device = defaultdict(list)
    for index, column in enumerate(columns):
        if isinstance(column[0], Tensor):
            by_device[column[0].device].append(index)
    found = {}
    for indices in by_device.values():
        scalars = on_one_device([each for index in indices for each in columns[index]])
        values = torch.stack(scalars).cpu().double().numpy()
        for index in indices:
            found[index], values = values[: len(columns[index])], values[len(columns[index]) :]
    return [found[index] if index in found else np.array(column) for index, column in enumerate(columns)]


def average_ranks(windows: list[np.ndarray]) -> np.ndarray:
    """One window from those of several ranks, of which some may have skipped a batch."""
    if len(windows) == 1:
        return windows[0]
    rows = np.concatenate(windows, axis=1)
    _, first, slot, count = np.unique(rows[0], return_index=True, return_inverse=True, return_counts=True)
    merged = rows[:, first]
    merged[2] = np.bincount(slot, rows[2]) / count
    return merged


class LoggedValues:
    """What `training_step` passed to `self.log`, from Lightning's store: `callback_metrics` may be a collective."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[Any, ...]] = {}

    @staticmethod
    def names(trainer: Any) -> list[str]:
        return [key.removeprefix(_PREFIX) for key in compat.training_results(trainer) if key.startswith(_PREFIX)]

    def fresh(self, trainer: Any, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        """Those of `names` that were logged since the last call."""
        results = compat.training_results(trainer)
        for name in names:
            metric = results.get(_PREFIX + name)
            if metric is None or metric.has_reset:
                continue
            is_summed = metric.is_tensor and not metric.meta.on_step
            value, last = metric.value if is_summed else compat.step_value(metric), self._seen.get(name)
            if not isinstance(value, Tensor) or (last and value is last[0]):
                continue
            size = getattr(metric, "cumulated_batch_size", None)
            self._seen[name] = (value, size, trainer.current_epoch)
            if not is_summed:
                yield name, value
            elif size is not None:  # logged for the epoch alone, so only a weighted sum is kept
                total, count = last[:2] if last and last[2] == trainer.current_epoch else (0, 0)
                yield name, (value - total) / (size - count)


def objectives(recording: Recording) -> tuple[set[str], set[str]]:
    """The logged names that hold a loss on which backward was called, and those that are only parts or metrics."""
    logged = {name: each.item() for name, each in recording.logged.items()}
    matches = [
        [name for name, value in logged.items() if math.isclose(value, loss.item(), rel_tol=1e-6)][:1]
        for loss in recording.backward
    ]
    whole = {name for names in matches for name in names}
    return whole, (set(logged) - whole if matches and all(matches) else set())
