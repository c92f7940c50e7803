"""`diagnose`: the verdicts of `LossMonitor` on a curve that is already complete."""

from typing import Any

import numpy as np

from lightning_hacks.record import Record
from lightning_hacks.rules.curves.context import Context
from lightning_hacks.rules.curves.summary import points
from lightning_hacks.rules.curves.watch import Watch


def diagnose(
    loss: Any,
    *,
    step: Any = None,
    lr: Any = None,
    val: Any = None,
    val_step: Any = None,
    mode: str | None = None,
    chance: float | None = None,
    total_steps: int | None = None,
    name: str = "loss",
    monitor: str = "val_loss",
) -> Record:
    """What `LossMonitor` would have said of this curve."""
    record, watch = Record(), Watch(Context(name, total_steps, chance))
    step = np.arange(len(loss)) if step is None else step
    record.add(watch.push(points(step, loss, np.nan if lr is None else lr)))
    record.sections["curves"] = {name: {"kind": "train", "chance": chance, **watch.chart()}}
    if val is not None and np.isfinite(val).any():
        at = int(np.nanargmax(val) if mode == "max" else np.nanargmin(val))
        record.best = {"monitor": monitor, "value": float(val[at]), "step": at if val_step is None else int(val_step[at])}
    return record
