"""What went first when a loss became non-finite, from evidence that costs an ordinary step no host read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_hacks.watch.arrays import any_non_finite
from lightning_hacks.watch.recording import Recording

WITNESS_SIZE = 8192  # elements: a bias or a norm's scale, never a matrix


class Witness:
    """Copies one small weight before each step. The first layer's is reached by a NaN from anywhere in backward."""

    def __init__(self, module: Any = None) -> None:
        small = (
            (name, weight)
            for name, weight in (module.named_parameters() if module is not None else ())
            if not is_lazy(weight) and weight.requires_grad and weight.ndim == 1 and 0 < len(weight) <= WITNESS_SIZE
        )
        self.name: str
        self.name, weight = next(small, ("", None))
        self.weight = torch.zeros(1) if weight is None else weight.detach()
        self.copy: Callable[[], Tensor | bytes] = self.weight.clone
        if self.weight.is_cpu and self.weight.is_contiguous():  # a tenth of the cost of a call into torch
            self.copy = self.weight.view(torch.uint8).numpy().tobytes
        self.copies: dict[int, Tensor | bytes] = {}
        """By the number of the batch that was about to begin."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A pickled callback must not take the weight along."""
        return Witness, ()

    def testify(self, number: int) -> tuple[str, str | None] | None:
        """What went first, given that the batch with this number had the first non-finite loss."""
        if not self.name or (copy := self.copies.get(number)) is None:
            return None
        weight = torch.frombuffer(bytearray(copy), dtype=self.weight.dtype) if isinstance(copy, bytes) else copy
        return ("forward", None) if _is_finite(weight) else ("gradient", self.name)


def in_recording(recording: Recording, module: Any) -> tuple[str, str | None] | None:
    """The first non-finite stage of a recorded step and its layer, if the loss is non-finite."""
    if recording.loss is None or _is_finite(recording.loss.read()):
        return None
    for entry in recording.entries:
        if not _is_finite(entry.value.read()):
            return "input", entry.layer
    for name, weight in () if recording.backward else module.named_parameters():  # a manual step has updated them
        if not is_lazy(weight) and not _is_finite(weight):
            return "weight", name
    if recording.last_output is None:
        return None
    if not _is_finite(recording.last_output.read()):
        return "activation", None
    return ("loss" if all(_is_finite(call.target.read()) for call in recording.losses) else "target"), None


def _is_finite(tensor: Tensor) -> bool:
    return not any_non_finite([tensor])
