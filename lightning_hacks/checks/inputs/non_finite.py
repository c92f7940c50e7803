"""Find the first NaN or infinity in a stream of batches, with no host read until the window closes."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_hacks.checks.inputs.rules.non_finite import Hole
from lightning_hacks.watch.arrays import is_dense, on_one_device
from lightning_hacks.watch.nests import leaves, tensors

HELD_BYTES = 1 << 22  # small batches are scanned together, which spreads the cost of each torch call over many steps
HELD_TENSORS = 256  # a tensor from a loader's worker keeps a file descriptor open, and the usual limit is 1,024
SEARCHED_ARRAYS, SEARCHED_ROWS = 64, 1 << 22  # of a dataset, once a hole is known; this takes well under a second

_Held = tuple[Any, int, int]  # a batch, its index and its step


class _Named(dict[str, Tensor]):
    """The tensors of a batch, under their whole names."""


def _tensors(batch: Any) -> dict[str, Tensor]:
    return batch if type(batch) is _Named else tensors(batch)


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
        self._held: list[_Held] = []
        self._scans: list[_Scan] = []
        self._capacity = 0
        self._is_plain = True
        """Whether batches hold little but tensors. Of any other, such as one with NumPy images, only those wait."""

    def add(self, batch: Any, batch_idx: int, step: int) -> None:
        self._held.append((batch if self._is_plain else _Named(tensors(batch)), batch_idx, step))
        if len(self._held) > self._capacity:
            self._scan_held(may_read=False)

    def holes(self) -> list[Hole]:
        """The first hole in each tensor since the last call."""
        self._scan_held(may_read=True)
        scans, self._scans = self._scans, []
        if not scans:
            return []
        found = torch.stack(on_one_device([each.found for each in scans])).tolist()
        holes: dict[str, Hole] = {}
        for scan, (bad_rows, *place) in zip(scans, found):
            if bad_rows and (hole := _located(scan, *place)).step < holes.setdefault(scan.name, hole).step:
                holes[scan.name] = hole
        return list(holes.values())

    def _scan_held(self, may_read: bool) -> None:
        held, self._held = self._held, []
        if not held:
            return
        parts = leaves(held[-1][0], is_leaf=lambda each: type(each) not in (dict, list, tuple))
        self._is_plain &= all(isinstance(each, Tensor | int | float | str | None) for _, each in parts)
        last = [each for each in _tensors(held[-1][0]).values() if is_dense(each)]
        size = sum(each.nbytes for each in last)
        self._capacity = min(HELD_BYTES // max(size, 1), HELD_TENSORS // max(len(last), 1))
        for name, stacked, group, origins in _grouped(held):
            if name not in self.ignored and stacked.numel() and not (may_read and stacked.sum().isfinite()):
                spans = [(tensor.shape[0], batch_idx, step) for tensor, (_, batch_idx, step) in zip(group, origins)]
                self._scans.append(_Scan(name, tuple(stacked.shape[1:]), spans, _first_hole(stacked.detach())))


_Group = tuple[str, Tensor, Sequence[Tensor], Sequence[_Held]]


def _grouped(held: list[_Held]) -> list[_Group]:
    """Flat batches of one layout, the usual case, are joined without a look at each, which costs more than the scan."""
    last = held[-1][0]
    items = last if type(last) is dict else dict(enumerate(last)) if type(last) in (list, tuple) else None
    if items and all(type(value) is Tensor for value in items.values()):
        with suppress(LookupError, RuntimeError, TypeError):
            groups = {key: [each[0][key] for each in held] for key, value in items.items() if _can_hold_a_hole(value)}
            return [(f"batch[{key!r}]", _joined(group), group, held) for key, group in groups.items()]
    return _grouped_by_shape(held)


def _grouped_by_shape(held: list[_Held]) -> list[_Group]:
    groups = defaultdict(list)
    for origin in held:
        for name, tensor in _tensors(origin[0]).items():
            if _can_hold_a_hole(tensor):
                groups[name, tensor.shape[1:], tensor.device].append((tensor, origin))
    split: list[Any] = [(key[0], *zip(*pairs)) for key, pairs in groups.items()]
    return [(name, _joined(group), group, origins) for name, group, origins in split]


def _joined(group: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(group)) if len(group) > 1 else group[0]


def _can_hold_a_hole(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and is_dense(tensor) and tensor.ndim > 0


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


def stored_rows(loader: Any, hole: Hole) -> tuple[str, list[int]] | None:
    """An array of the dataset that has holes in the same place, and their rows. No sample is fetched to find it."""
    for name, array in islice(leaves(getattr(loader, "dataset", None), "dataset"), SEARCHED_ARRAYS):
        if (
            isinstance(array, Tensor | np.ndarray)
            and array.ndim == 1 + len(hole.position)
            and len(array) <= SEARCHED_ROWS
        ):
            with suppress(IndexError, TypeError, RuntimeError):  # another shape, or not numbers
                place: Any = (slice(None), *hole.position)
                column = array[place]
                finite = column.isfinite().cpu().numpy() if isinstance(column, Tensor) else np.isfinite(column)
                if not finite.all():
                    return name, np.flatnonzero(~finite).tolist()
    return None
