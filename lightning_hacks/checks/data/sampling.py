"""Bounded samples of the batches that pass through the hooks. They wait on the device until they are read."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_hacks.checks.data.rules.rows import Layout, Part, Rows
from lightning_hacks.checks.inputs.rules.values import is_image
from lightning_hacks.core.findings import Skip
from lightning_hacks.watch.arrays import has_real_rows
from lightning_hacks.watch.recording import Recording
from lightning_hacks.watch.task import Task

MAX_ROWS = 2048  # two such samples of 50,000 images that are all leaked share dozens
MAX_VALUES = 1 << 21  # 8 MB
MAX_BATCHES = 128  # unless they are so small that they hold under MIN_ROWS
MIN_ROWS = 512
SHARES = 8  # batches that a sample spans at least, so that repeats show even when batches are large
MAX_PARTS = 32
IMAGE_VALUES, SEQUENCE_VALUES = 1024, 4096  # of one sample


def labels_of(layout: Layout, batch: dict[str, Tensor]) -> Tensor | None:
    """A number for each sample. A mask or a vector is averaged along a ramp, so that places count too."""
    if layout.label is None or (labels := batch.get(layout.label)) is None or not has_real_rows(labels):
        return None
    labels = labels.detach().reshape(len(labels), -1)
    if not layout.single_label:
        return (labels * torch.linspace(0.1, 1.9, labels.shape[1], device=labels.device)).float().mean(1)
    if labels.shape[1] > 1:
        return labels.float().argmax(1)
    return labels[:, 0].to(torch.long if layout.has_classes else torch.float32, copy=True)


def find_layout(recording: Recording, task: Task | None, batch_size: int | None) -> Layout:
    batch = {name: each for name, each in recording.served.items() if has_real_rows(each)}
    names = [name for name in batch if name in recording.inputs]
    if not names:
        raise Skip("no dense tensor of the batch reaches a layer with weights")
    lists = {name.rpartition("[")[0] for name in names}
    if len(lists) == 1 and len(names) == batch_size != 1 and all(len(batch[name]) != batch_size for name in names):
        layout = Layout(names, listed=True)
    elif batch_size and all(batch[name].shape[1:2] == (batch_size,) != batch[name].shape[:1] for name in names):
        layout = Layout(names[:MAX_PARTS], time_major=True)
    else:
        rows = len(max((batch[name] for name in names), key=lambda each: (each.is_floating_point(), each.numel())))
        layout = Layout([name for name in names if len(batch[name]) == rows][:MAX_PARTS])
    if task and len(targets := (task.sources - recording.inputs) & batch.keys()) == 1:
        _add_label(layout, min(targets), batch, task)
        if task.classes and not task.whole and recording.loss is not None:
            others = (recording.loss.origin.sources - recording.inputs - targets) & batch.keys()
            layout.weighted = any(batch[name].is_floating_point() for name in others)
    if task is None:
        layout.unread_targets = recording.loss is None or bool(recording.loss.origin.sources - recording.inputs)
    layout.recall_matters = bool(task and (layout.single_label or task.whole))
    return layout


def _add_label(layout: Layout, name: str, batch: dict[str, Tensor], task: Task) -> None:
    raw = batch[name]
    one_hot = task.kind == "multiclass" and raw.shape == task.shape and raw.ndim == 2
    if raw.numel() == len(raw) or one_hot:
        layout.label, layout.single_label = name, True
        layout.has_classes = one_hot or (bool(task.classes) and bool((raw.float().frac() == 0).all()))
        given, used = labels_of(layout, batch), task.labels().flatten()
        if layout.has_classes and given is not None and task.counted().all():
            layout.counts_as_is = torch.equal(given.sort().values, used.to(given.device).sort().values)
    elif task.kind != "multiclass" and raw.numel() == task.target.numel() and not layout.time_major:
        layout.label = name


class Sample:
    """Thinned copies of the first rows of the batches that it is given."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.room = MAX_ROWS
        self.rows = 0
        self._offered = 0
        self._taken: list[tuple[int, list[Tensor], Tensor | None]] = []  # each batch's index, inputs and labels
        self._shapes: list[tuple[torch.Size, bool]] = []

    @property
    def full(self) -> bool:
        return self.rows >= self.room or (len(self._taken) >= MAX_BATCHES and self.rows >= MIN_ROWS)

    def add(self, batch: dict[str, Tensor], batch_idx: int, shares: int = SHARES) -> None:
        """Take from `batch` at most one of `shares` equal parts of the room."""
        found = [batch.get(name) for name in self.layout.inputs]
        parts = [each.detach() for each in found if each is not None and has_real_rows(each)]
        if self.layout.time_major:
            parts = [each.swapaxes(0, 1) for each in parts if each.ndim > 1]
        if len(parts) < len(found) or not (self.layout.listed or len({len(each) for each in parts}) == 1):
            return
        labels = labels_of(self.layout, batch)
        size = len(parts) if self.layout.listed else len(parts[0])
        if self.layout.listed:
            parts = [_stacked([_thinned(each[None]) for each in parts])]
        if not self._shapes:
            self._shapes = [(each.shape[1:], each.is_floating_point()) for each in parts]
            width = sum(math.prod(map(len, _kept(shape))) for shape, _ in self._shapes)
            self.room = min(MAX_ROWS, max(MAX_VALUES // width, 64))
        taken = min(size, max(self.room // shares, 1))
        labels = labels[:taken] if labels is not None and len(labels) == size else None
        self._taken.append((batch_idx, [_thinned(each[:taken]) for each in parts], labels))
        self.rows += taken
        self._offered += size

    def read(self, batches: float) -> Rows:
        """The sample on the host, as part of an epoch of this many batches. Non-finite values count as 0."""
        if not self._taken:
            raise Skip("the batches do not keep one layout")
        indices, inputs, given = zip(*self._taken)
        parts = []
        for name, pieces, (shape, is_float) in zip(self.layout.inputs, zip(*inputs), self._shapes):
            values = _stacked(list(pieces)).nan_to_num_(0, 0, 0).cpu().numpy()
            axes = [kept if len(kept) == size else range(size) for kept, size in zip(_kept(shape), values.shape[1:])]
            parts.append(Part(name, values, axes, is_float))
        labels = None if any(each is None for each in given) else torch.cat(given).nan_to_num(0, 0, 0).cpu().numpy()
        batch = np.repeat(indices, [len(each[0]) for each in inputs])
        served = min(1.0, len(self._taken) / batches) if 0 < batches < math.inf else 1.0
        return Rows(parts, batch, labels, served * self.rows / self._offered, self._offered // len(self._taken))


def _kept(shape: torch.Size) -> list[Any]:
    """The indices kept on each axis: a sequence's start, so that overlaps show, or an image's grid and edges."""
    sizes = list(shape) or [1]
    while math.prod(sizes) > (IMAGE_VALUES if is_image(shape) else SEQUENCE_VALUES):
        sizes[sizes.index(max(sizes))] = max(sizes) * 3 // 4
    if not is_image(shape):
        return [range(size) for size in sizes]
    return [np.linspace(0, whole - 1, size).round().astype(int) for whole, size in zip(shape, sizes)]


def _thinned(tensor: Tensor) -> Tensor:
    tensor = tensor[:, None] if tensor.ndim == 1 else tensor
    if math.prod(tensor.shape[1:]) > IMAGE_VALUES:
        for axis, kept in enumerate(_kept(tensor.shape[1:]), 1):
            if isinstance(kept, range):
                tensor = tensor.narrow(axis, 0, len(kept))
            elif len(kept) < tensor.shape[axis]:
                grid = torch.linspace(0, tensor.shape[axis] - 1, len(kept), device=tensor.device)
                tensor = tensor.index_select(axis, grid.round().long())
    return tensor.to(torch.float32, copy=True)


def _stacked(pieces: list[Tensor]) -> Tensor:
    """Joined along the first axis, and padded with zeros along the others."""
    if len({each.shape[1:] for each in pieces}) == 1:
        return torch.cat(pieces)
    if len({each.ndim for each in pieces}) > 1:
        raise Skip("the batches do not keep one layout")
    shape = [max(sizes) for sizes in zip(*(each.shape[1:] for each in pieces))]
    whole = pieces[0].new_zeros(sum(map(len, pieces)), *shape)
    for piece, rows in zip(pieces, whole.split([len(each) for each in pieces])):
        rows[tuple(map(slice, piece.shape))] = piece
    return whole
