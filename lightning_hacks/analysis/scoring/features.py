"""The model's features of a batch: what enters the last layer that has weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from einops import reduce
from torch import Tensor, nn

WIDEST = 256  # wider features are projected at random, which keeps distances to within about a tenth


@contextmanager
def last_input(module: nn.Module) -> Iterator[list[Tensor]]:
    """A list that ends up holding the features, with their channels last, if any layer was called."""
    found: list[Tensor] = []

    def note(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and isinstance(inputs[0], Tensor) and inputs[0].is_floating_point() and inputs[0].ndim > 1:
            found[:] = [inputs[0] if isinstance(layer, nn.Linear | nn.LayerNorm) else inputs[0].movedim(1, -1)]

    with ExitStack() as stack:
        for layer in module.modules():
            if [*layer.parameters(False)] and not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_pre_hook(note))
        yield found


def pooled(found: list[Tensor], count: int) -> np.ndarray | None:
    """One row for each of `count` examples, averaged over positions."""
    if not found or len(found[0]) != count or type(found[0]) is not Tensor or found[0].is_nested:
        return None
    rows = reduce(found[0].detach().float(), "example ... channel -> example channel", "mean").cpu().numpy()
    if rows.shape[1] > WIDEST:
        rows = rows @ np.random.default_rng(0).standard_normal((rows.shape[1], WIDEST), dtype=np.float32)
    return np.nan_to_num(rows)
