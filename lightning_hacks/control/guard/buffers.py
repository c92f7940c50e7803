"""A standing copy of a model's buffers, cheap enough to refresh on every step."""

from collections import defaultdict
from operator import is_

import torch
from torch import Tensor, nn

from lightning_hacks.watch import compat


class BufferBackup:
    """Puts back what a forward pass changed, such as BatchNorm's statistics, whether in place or by assignment."""

    def __init__(self, module: nn.Module) -> None:
        self.slots = [(store, name) for store in map(compat.buffers_of, module.modules()) for name in store]
        self._live: list[Tensor | None] = []
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []

    def save(self) -> None:
        live = [store.get(name) for store, name in self.slots]
        if self._groups and all(map(is_, live, self._live)):
            for copies, originals in self._groups:
                compat.copy_all(copies, originals)
            return
        kinds = defaultdict(list)  # one kernel copies all tensors of a device and dtype
        for buffer in live:
            if buffer is not None and not nn.parameter.is_lazy(buffer) and buffer.layout == torch.strided:
                kinds[buffer.device, buffer.dtype].append(buffer.data)
        self._live = live
        self._groups = [([each.clone() for each in group], group) for group in kinds.values()]

    def put_back(self) -> None:
        for (store, name), buffer in zip(self.slots, self._live):
            store[name] = buffer
        for copies, originals in self._groups:
            for original, copy in zip(originals, copies):
                if 0 not in original.stride():  # an expanded constant cannot be written to
                    original.copy_(copy)
