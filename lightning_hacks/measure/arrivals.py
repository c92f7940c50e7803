"""Bounded samples of the data where it meets the model's first weights."""

import math
from dataclasses import replace

import numpy as np
import torch
from einops import rearrange

from lightning_hacks.measure.arrays import has_real_rows
from lightning_hacks.measure.nests import tensors
from lightning_hacks.measure.trace import CHANNELS_FIRST, Entry, Trace
from lightning_hacks.rules.data.inputs import Arrival

MAX_LAYERS = 8  # first layers that are followed; a table can have an embedding for each column
MAX_SAMPLES = 256  # of one batch
MAX_COLUMNS = 1024
VALUES = 1 << 16  # of one batch at one layer; shares and means are then good to under 1%


def first_entries(trace: Trace) -> list[Entry]:
    """The first tensor that meets each of the first layers."""
    found: dict[str, Entry] = {}
    for entry in trace.entries:
        if has_real_rows(entry.tensor):
            found.setdefault(entry.layer, entry)
    return sorted(found.values(), key=lambda entry: not entry.tensor.is_floating_point())[:MAX_LAYERS]


def add_arrivals(known: dict[str, Arrival], trace: Trace) -> None:
    """Add this replay's samples to `known`, by layer."""
    batch = {name: each for name, each in tensors(trace.batch).items() if has_real_rows(each)}
    varying = {name for name in trace.inputs & batch.keys() if (batch[name] != batch[name][:1]).any()}
    for entry in first_entries(trace):
        values, stride = _thinned(entry)
        if not len(values := values[np.isfinite(values).all((1, 2))]):
            continue
        sources = [batch[name] for name in entry.sources & batch.keys()]
        arrival = Arrival(
            layer=entry.layer,
            source=_short(sorted(entry.sources)),
            values=values,
            stride=stride,
            op=entry.op,
            is_float=entry.tensor.is_floating_point(),
            is_image=entry.op in ("conv2d", "conv3d") or any(each.ndim >= 4 for each in sources),
            reshaped=not any(values.shape[-1] in each.shape[1:] for each in sources),
            beside_varying=bool(varying - entry.sources),
        )
        known[entry.layer] = _joined(known[entry.layer], arrival) if entry.layer in known else arrival


def _short(names: list[str]) -> str:
    return " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more"


def _joined(old: Arrival, new: Arrival) -> Arrival:
    if old.values.shape[-1] != new.values.shape[-1]:
        return old
    positions = min(old.values.shape[1], new.values.shape[1])
    values = np.concatenate([old.values[:, :positions], new.values[:, :positions]])
    return replace(old, values=values, beside_varying=old.beside_varying or new.beside_varying)


def _thinned(entry: Entry) -> tuple[np.ndarray, int]:
    """[samples, positions, columns], at the same random positions each time, and the stride of the columns."""
    tensor = entry.tensor.detach()[:MAX_SAMPLES]
    if tensor.ndim == 1 or not tensor.is_floating_point():
        tensor = tensor.unsqueeze(-1)
    channels_first = entry.op.startswith(CHANNELS_FIRST)
    pattern = (
        "sample column ... -> sample (...) column" if channels_first else "sample ... column -> sample (...) column"
    )
    tensor = rearrange(tensor, pattern)
    stride = math.ceil(tensor.shape[-1] / MAX_COLUMNS)
    tensor = tensor[..., ::stride]
    tensor = tensor[: VALUES // tensor.shape[-1]]
    room = max(1, VALUES // (len(tensor) * tensor.shape[-1]))
    if tensor.shape[1] > room:
        picked = np.random.default_rng(0).choice(tensor.shape[1], room, replace=False)
        tensor = tensor[:, torch.from_numpy(picked).to(tensor.device)]
    return tensor.float().cpu().numpy().copy(), stride
