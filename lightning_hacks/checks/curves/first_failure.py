"""What went first when a loss became non-finite, from evidence that costs an ordinary step no host read."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_hacks.checks.curves.rules.values import Origin
from lightning_hacks.watch.arrays import any_non_finite
from lightning_hacks.watch.recording import Recording

MAX_COPIED = 8192  # elements: a bias or a norm's scale, never a matrix


class FailureTrace:
    """Holds, by batch number, a copy of one small weight from before each step, and what recordings have shown.

    The weight is the first layer's, which a NaN reaches from anywhere in backward.
    """

    def __init__(self, module: Any = None) -> None:
        small = (
            (name, weight)
            for name, weight in (module.named_parameters() if module is not None else ())
            if not is_lazy(weight) and weight.requires_grad and weight.ndim == 1 and 0 < len(weight) <= MAX_COPIED
        )
        name, weight = next(small, ("", None))
        self.name: str = name
        self.weight = torch.zeros(1) if weight is None else weight.detach()
        self.copy: Callable[[], Tensor | bytes] = self.weight.clone
        if self.weight.is_cpu and self.weight.is_contiguous():  # a tenth of the cost of a call into torch
            self.copy = self.weight.view(torch.uint8).numpy().tobytes
        self.copies: dict[int, Tensor | bytes] = {}
        self.recorded: dict[int, Origin] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A pickled callback must not take the weight along."""
        return FailureTrace, ()

    def drain(self, windows: dict[str, np.ndarray]) -> dict[tuple[str, int], Origin]:
        """By the name of each loss that was non-finite in its window, and the first such step."""
        found = {}
        for name, (numbers, steps, losses, *_) in windows.items():
            if not (finite := np.isfinite(losses)).all():
                found[name, int(steps[finite.argmin()])] = self._origin(int(numbers[finite.argmin()]))
        self.copies, self.recorded = dict([*self.copies.items()][-1:]), {}  # the last is for the step to come
        return found

    def _origin(self, number: int) -> Origin:
        recorded, copy = self.recorded.get(number, (None, None)), self.copies.get(number)
        if recorded[0] not in (None, "weight") or number == 1 or not self.name or copy is None:
            return recorded
        weight = torch.frombuffer(bytearray(copy), dtype=self.weight.dtype) if isinstance(copy, bytes) else copy
        return ("gradient", self.name) if any_non_finite([weight]) else ("forward", None)


def in_recording(recording: Recording, module: Any) -> Origin | None:
    """The first non-finite stage of a recorded step and its layer, if the loss is non-finite."""
    if recording.loss is None or not any_non_finite([recording.loss.read()]):
        return None
    for entry in recording.entries:
        if any_non_finite([entry.value.read()]):
            return "input", entry.layer
    for name, weight in () if recording.backward else module.named_parameters():  # a manual step has updated them
        if not is_lazy(weight) and any_non_finite([weight]):
            return "weight", name
    if recording.last_output is None:
        return None
    if any_non_finite([recording.last_output.read()]):
        return "activation", None
    return ("target" if any_non_finite(call.target.read() for call in recording.losses) else "loss"), None
