"""Find the first NaN or infinity in a stream of batches, with no host read until the window closes."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_hacks.measure.nests import tensors
from lightning_hacks.rules.data.non_finite import Hole

HELD_BYTES = 1 << 20  # small batches are scanned together, which spreads the cost of each torch call over many steps
HELD_TENSORS = 128  # a tensor from a loader's worker keeps a file descriptor open


class _Scan(NamedTuple):
    name: str
    shape: tuple[int, ...]
    spans: list[tuple[int, int, int]]
    """For each batch that was scanned: its rows, index and step."""
    found: Tensor
    """The number of bad rows, the first of them, its first bad position, and 0, 1 or 2 for NaN, inf or -inf."""


class HoleWatch:
    def __init__(self) -> None:
        self.ignored: set[str] = set()
        self._held: list[tuple[Any, int, int]] = []
        self._scans: list[_Scan] = []
        self._capacity = 0

    def add(self, batch: Any, batch_idx: int, step: int) -> None:
        self._held.append((batch, batch_idx, step))
        if len(self._held) >= self._capacity:
            self._scan_held()

    def holes(self) -> list[Hole]:
        """The first hole in each tensor since the last call, read in one transfer."""
        self._scan_held()
        scans, self._scans = self._scans, []
        if not scans:
            return []
        device = scans[0].found.device
        holes: dict[str, Hole] = {}
        for scan, (bad_rows, *place) in zip(scans, torch.stack([each.found.to(device) for each in scans]).tolist()):
            if bad_rows and (hole := _located(scan, *place)).step < holes.setdefault(scan.name, hole).step:
                holes[scan.name] = hole
        return list(holes.values())

    def _scan_held(self) -> None:
        held, self._held = self._held, []
        if not held:
            return
        last = [each for each in tensors(held[-1][0]).values() if _is_dense(each)]
        size = sum(each.nbytes for each in last)
        self._capacity = min(HELD_BYTES // max(size, 1), HELD_TENSORS // max(len(last), 1))
        groups = defaultdict(list)
        for batch, batch_idx, step in held:
            for key, tensor in _floats(batch):
                groups[key, tensor.shape[1:], tensor.device].append((tensor, batch_idx, step))
        for (key, shape, _), group in groups.items():
            name = key if isinstance(key, str) else f"batch[{key[0]!r}]"
            if name not in self.ignored:
                stacked = torch.cat([each[0] for each in group]) if len(group) > 1 else group[0][0]
                spans = [(tensor.shape[0], batch_idx, step) for tensor, batch_idx, step in group]
                if stacked.numel():
                    self._scans.append(_Scan(name, tuple(shape), spans, _first_hole(stacked.detach())))


def _floats(batch: Any) -> Iterable[tuple[Any, Tensor]]:
    """Each float tensor, under its name or, in a flat batch, under `(key,)`: naming costs more than scanning."""
    if (kind := type(batch)) in (list, tuple, dict):
        found = []
        for key, value in batch.items() if kind is dict else enumerate(batch):
            if type(value) is not Tensor:
                break
            if value.dtype.is_floating_point and _is_dense(value) and value.ndim:
                found.append(((key,), value))
        else:
            return found
    named = tensors(batch).items()
    return [(name, each) for name, each in named if each.is_floating_point() and _is_dense(each) and each.ndim]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _first_hole(stacked: Tensor) -> Tensor:
    """A row's sum is finite only if its values are, so the whole tensor is read once and never copied."""
    rows = stacked.unsqueeze(-1)
    wide = torch.promote_types(rows.dtype, torch.float32)
    bad = rows.sum(tuple(range(1, rows.ndim)), dtype=wide).mul(0).isnan()
    row = bad.byte().argmax(0, keepdim=True)
    values = rows.index_select(0, row).reshape(-1)
    holes = values.mul(0).isnan()
    position = holes.byte().argmax(0, keepdim=True)
    value = values.index_select(0, position)
    return torch.cat([bad.sum(0, keepdim=True) * holes.any(), row, position, (value > 0) + 2 * (value < 0)])


def _located(scan: _Scan, row: int, position: int, kind: int) -> Hole:
    ends = np.cumsum([span[0] for span in scan.spans])
    index = int(np.searchsorted(ends, row, side="right"))
    rows, batch_idx, step = scan.spans[index]
    where = tuple(map(int, np.unravel_index(position, scan.shape))) if scan.shape else ()
    return Hole(scan.name, ("NaN", "inf", "-inf")[kind], int(row - ends[index] + rows), where, batch_idx, step)


def first_hole(name: str, tensor: Tensor, batch_idx: int, step: int) -> Hole | None:
    """The same search in one tensor, read at once."""
    bad_rows, *place = (found := _first_hole(tensor.detach())).tolist()
    scan = _Scan(name, tuple(tensor.shape[1:]), [(len(tensor), batch_idx, step)], found)
    return _located(scan, *place) if bad_rows else None


def any_non_finite(values: Iterable[Any]) -> bool:
    """Of a sharded weight, only this rank's part is read."""
    local = [getattr(each, "_local_tensor", each).detach() for each in values if isinstance(each, Tensor)]
    flags = [each.isfinite().all() for each in local if _is_dense(each)]
    return bool(flags) and not torch.stack([each.to(flags[0].device) for each in flags]).all().item()
