"""Samples from the user's `generate`, and the training data to hold them against."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from lightning_hacks.core.findings import UsageError
from lightning_hacks.watch.arrays import to_array
from lightning_hacks.watch.rehearse.rehearsal import Rehearsal

MOST = 256  # samples: enough for a scatter plot, and their pairwise distances stay cheap


def generated(module: Any, generate: Callable[[Any], Any]) -> np.ndarray:
    """Call `generate` on a copy, in eval mode and under a fixed seed. Strings come back as an array of objects."""
    rehearsal = Rehearsal(module)
    with rehearsal.running():
        made = rehearsal.call(generate)
        made = made.clone() if isinstance(made, torch.Tensor) else made
    if isinstance(made, list | tuple) and made and all(isinstance(each, str) for each in made):
        return np.array(made[:MOST], dtype=object)
    if isinstance(made, np.ndarray | torch.Tensor) and made.ndim and 0 not in made.shape:
        return to_array(torch.as_tensor(made[:MOST])).copy()
    raise UsageError(
        f"generate must return a tensor or array with a sample in each row, or a list of strings, not {made!r:.60}"
    )


def real_like(made: np.ndarray, batch: Mapping[str, torch.Tensor]) -> np.ndarray | None:
    """The tensor of a training batch whose samples have the size of the generated ones, in their shape."""
    fitting = [
        each
        for each in batch.values()
        if each.ndim > 1 and each.layout is torch.strided and len(each) and each[0].numel() == made[:1].size
    ]
    if made.dtype.kind == "O" or not fitting:
        return None
    return to_array(fitting[0][:MOST]).reshape(-1, *made.shape[1:]).copy()
