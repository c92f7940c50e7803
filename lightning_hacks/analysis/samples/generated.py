"""Samples from the user's `generate`, and the training data to hold them against."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from lightning_hacks.analysis.samples.rules import CollapseDetector
from lightning_hacks.core.findings import UsageError
from lightning_hacks.watch.arrays import to_array
from lightning_hacks.watch.rehearse.rehearsal import Rehearsal

MOST = 256  # samples: enough for a scatter plot, and their pairwise distances stay cheap


class Generation:
    """The user's `generate`, with samples of the first training batches in the shape of its own."""

    def __init__(self, generate: Callable[[Any], Any]) -> None:
        self.generate, self.detector = generate, CollapseDetector()
        self.real: list[np.ndarray] = []
        self._first: np.ndarray | None = None

    def samples(self, module: Any) -> np.ndarray:
        """Call `generate` on a copy, in eval mode and under a fixed seed. Strings come back as an array of objects."""
        rehearsal = Rehearsal(module)
        with rehearsal.running():
            made = rehearsal.call(self.generate)
            made = made.clone() if isinstance(made, torch.Tensor) else made
        made = _as_array(made)
        self._first = made if self._first is None else self._first
        return made

    def add_real(self, batch: Mapping[str, torch.Tensor]) -> None:
        """Keep the tensor of a training batch whose samples have the size of the generated ones."""
        if (made := self._first) is not None and made.dtype.kind != "O":
            dense = [each for each in batch.values() if each.ndim > 1 and each.layout is torch.strided and len(each)]
            fitting = [each for each in dense if each[0].numel() == made[:1].size]
            self.real += [to_array(each[:MOST]).reshape(-1, *made.shape[1:]).copy() for each in fitting[:1]]

    def real_like(self, made: np.ndarray) -> np.ndarray | None:
        return np.concatenate(self.real) if self.real and self.real[0].shape[1:] == made.shape[1:] else None


def _as_array(made: Any) -> np.ndarray:
    if isinstance(made, list | tuple) and made and all(isinstance(each, str) for each in made):
        return np.array(made[:MOST], dtype=object)
    if isinstance(made, np.ndarray | torch.Tensor) and made.ndim and 0 not in made.shape:
        return to_array(torch.as_tensor(made[:MOST])).copy()
    raise UsageError(
        f"generate must return a tensor or array with a sample in each row, or a list of strings, not {made!r:.60}"
    )
