"""The norms of weights, gradients and updates around one optimizer step, with no copy of the weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_hacks.watch.arrays import norm, on_one_device
from lightning_hacks.watch.calls import owner

SAMPLE = 2048  # values of a tensor, which give the norm of a dense update to about 2%
GROUPS = 40  # rows that stay readable in a chart or a table


class Norms(NamedTuple):
    """Squared norms and sizes, which add up over the tensors of a layer or a group."""

    gradient: float
    weight: float
    update: float
    default: float
    """What `weight` would be at half the scale of torch's default initialisation. 0 for a vector."""
    parameters: float


def sample(weight: Tensor) -> Tensor:
    """Evenly spread values, at a stride that visits every column."""
    count = weight.numel()
    stride = max(1, count // SAMPLE)
    while math.gcd(stride, count) > 1:
        stride += 1
    if any(step == 0 for step in weight.stride()):
        weight = weight.contiguous()
    return _real(weight.detach().as_strided((-(-count // stride),), (stride,)))


def samples(weights: Iterable[Tensor]) -> Tensor:
    """One copy of the samples of all `weights`."""
    return _joined([sample(weight) for weight in weights])


class Reading:
    """Opened with the gradients of a step, closed after it, and brought to the host later."""

    def __init__(self, weights: dict[str, nn.Parameter], gradient_scale: float = 1.0) -> None:
        self._weights, self._scale = weights, gradient_scale
        self.with_gradient = {name for name, weight in weights.items() if weight.grad is not None}
        gradients = [_values(weight.grad) for weight in weights.values() if weight.grad is not None]
        self._norms = _joined([norm(each.detach())[None] for each in [*weights.values(), *gradients]])
        views = [sample(weight) for weight in weights.values()]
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


def _values(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _real(values: Tensor) -> Tensor:
    return values.real if values.is_complex() else values


def _joined(parts: list[Tensor]) -> Tensor:
    joined = torch.cat(on_one_device(parts))
    return joined.float() if joined.element_size() < 4 else joined


def summed(norms: dict[str, Norms], key: Callable[[str], str] = owner) -> dict[str, Norms]:
    """By layer, or by whatever `key` makes of a name."""
    rows = defaultdict(list)
    for name, each in norms.items():
        rows[key(name)].append(each)
    return {name: Norms(*map(sum, zip(*members))) for name, members in rows.items()}


def groups(layers: Sequence[str]) -> dict[str, str]:
    """Each layer's group: the deepest level of modules that fits, or runs of neighbours where one level is too wide."""
    paths = [layer.split(".") for layer in layers]
    levels = [[".".join(path[:depth]) for path in paths] for depth in range(1, max(map(len, paths), default=0) + 1)]
    fitting = [level for level in levels if len(set(level)) <= GROUPS]
    if len(fitting) == len(levels) or (fitting and len(set(fitting[-1])) >= GROUPS // 4):
        return dict(zip(layers, fitting[-1] if fitting else []))
    level = levels[len(fitting)]
    names = list(dict.fromkeys(level))
    size = math.ceil(len(names) / GROUPS)
    runs = [[name for _, name in run] for _, run in groupby(enumerate(names), lambda pair: pair[0] // size)]
    merged = {name: "-".join(dict.fromkeys((run[0], run[-1]))) for run in runs for name in run}
    return {layer: merged[name] for layer, name in zip(layers, level)}
