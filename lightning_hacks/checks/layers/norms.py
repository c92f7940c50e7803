"""The norms of weights, gradients and updates around one optimizer step, with no copy of the weights."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_hacks.watch.arrays import norm, on_one_device, stored_values
from lightning_hacks.watch.calls import owner
from lightning_hacks.watch.weights import sample

VALUES = 4096  # of a tensor, which give the norm of a dense update to about 1%


class Norms(NamedTuple):
    """Squared norms and sizes, which add up over the tensors of a layer or a group."""

    gradient: float
    weight: float
    update: float
    default: float
    """What `weight` would be at half the scale of torch's default initialisation. 0 for a vector."""
    parameters: float


def samples(weights: Iterable[Tensor]) -> Tensor:
    """One copy of the samples of all `weights`."""
    return _joined([sample(weight, VALUES) for weight in weights])


class StepNorms:
    """Opened with the gradients of a step, closed after it, and brought to the host later."""

    def __init__(self, weights: dict[str, nn.Parameter], gradient_scale: float = 1.0) -> None:
        self._weights, self._scale = weights, gradient_scale
        self.with_gradient = {name for name, weight in weights.items() if weight.grad is not None}
        gradients = [stored_values(weight.grad) for weight in weights.values() if weight.grad is not None]
        self._norms = _joined([norm(each.detach())[None] for each in [*weights.values(), *gradients]])
        views = [sample(weight, VALUES) for weight in weights.values()]
        self._lengths = np.array([len(view) for view in views])
        self._change = _joined(views)

    def close(self) -> None:
        self._change -= samples(self._weights.values())

    def norms(self) -> dict[str, Norms]:
        """By parameter."""
        both = torch.cat([self._norms, self._change]).cpu().numpy().astype(float) ** 2
        weights, gradients, change = np.split(both, [len(self._weights), len(self._norms)])
        updates = np.add.reduceat(change, self._lengths.cumsum() - self._lengths) / self._lengths
        unscaled = iter(gradients / self._scale**2)
        found = {}
        for (name, tensor), weight, update in zip(self._weights.items(), weights, updates):
            gradient = next(unscaled) if name in self.with_gradient else 0.0
            default = len(tensor) / 12 if tensor.ndim > 1 else 0.0
            found[name] = Norms(gradient, weight, update * tensor.numel(), default, tensor.numel())
        return found


def _joined(parts: list[Tensor]) -> Tensor:
    joined = torch.cat(on_one_device(parts))
    return joined.to(torch.promote_types(joined.dtype, torch.float32))


def summed(norms: dict[str, Norms], key: Callable[[str], str] = owner) -> dict[str, Norms]:
    """By layer, or by whatever `key` makes of a name."""
    rows = defaultdict(list)
    for name, each in norms.items():
        rows[key(name)].append(each)
    return {name: Norms(*map(sum, zip(*members))) for name, members in rows.items()}
