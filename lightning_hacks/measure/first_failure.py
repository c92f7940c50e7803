"""What went first when a loss became non-finite, from evidence that costs an ordinary step no host read."""

from typing import Any

import torch
from torch import Tensor

from lightning_hacks.measure.trace import Trace

WITNESS_SIZE = 8192  # elements: a bias or a norm's scale, never a matrix


class Witness:
    """Copies one small weight before each step. The first layer's is reached by a NaN from anywhere in backward."""

    def __init__(self, module: Any = None) -> None:
        small = (
            (name, weight)
            for name, weight in (module.named_parameters() if module is not None else ())
            if weight.requires_grad and weight.ndim == 1 and 0 < len(weight) <= WITNESS_SIZE
        )
        self.name, weight = next(small, ("", None))
        self.weight = None if weight is None else weight.detach()
        self.copies: dict[int, Tensor] = {}

    def note(self, number: int) -> None:
        if self.weight is not None:
            self.copies[number] = self.weight.clone()

    def testify(self, number: int) -> tuple[str, str | None] | None:
        """What went first, given that the batch with this number had the first non-finite loss."""
        if number not in self.copies:
            return None
        return ("forward", None) if _is_finite(self.copies[number]) else ("gradient", self.name)


def in_replay(trace: Trace, module: Any) -> tuple[str, str | None] | None:
    """The first non-finite stage of a replayed step and its layer, if the loss is non-finite."""
    if trace.loss is None or _is_finite(trace.loss):
        return None
    for entry in trace.entries:
        if not _is_finite(entry.tensor):
            return "input", entry.layer
    for name, weight in module.named_parameters():
        if not _is_finite(weight):
            return "weight", name
    if trace.last_output is None:
        return None
    if not _is_finite(trace.last_output):
        return "activation", None
    return ("loss" if all(_is_finite(call.target) for call in trace.losses) else "target"), None


def _is_finite(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided or bool(tensor.isfinite().all())
