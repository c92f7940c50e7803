"""The `run` key of the report: which run this is, what it was given, and how far it has got."""

import re
import zlib
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from datetime import datetime
from enum import Enum
from itertools import islice
from numbers import Real
from os import PathLike
from secrets import token_hex
from types import SimpleNamespace
from typing import Any

import torch

from lightning_hacks.core import progress
from lightning_hacks.core.findings import FindingError
from lightning_hacks.engine import plan
from lightning_hacks.engine.run import Run
from lightning_hacks.render import loggers
from lightning_hacks.watch import compat, weights
from lightning_hacks.watch.arrays import is_dense

MOST_SETTINGS, LONGEST_LIST, LONGEST_TEXT = 500, 32, 200  # beyond these, a hyperparameter is data
FINGERPRINTED = 4  # tensors at each end of the model; fine-tuning may leave either end frozen
_SECRET = re.compile(r"password|secret|(api|access|private).?key|(api|access|auth|hf|hub).?token$|^token$", re.I)


def identity(run: Run, name: str) -> dict[str, Any]:
    """What stays the same when the run is resumed. `name` is the callbacks' own, for a run with no logger."""
    return {"id": f"{name}-{token_hex(2)}", "name": loggers.run_name(run.trainer) or name, "started": _now()}


def setup(run: Run) -> dict[str, Any]:
    """What this call of the Trainer was given."""
    given = {**getattr(run.trainer.datamodule, "hparams", {}), **run.module.hparams}
    settings = dict(islice(_flattened(given), MOST_SETTINGS))
    return {"seed": torch.initial_seed(), "settings": settings, "process": progress.this_process()}


def planned(run: Run) -> dict[str, Any]:
    return {"plan": {"steps": plan.total_steps(run.trainer), "epochs": plan.limits(run.trainer).get("epochs")}}


def position(run: Run) -> dict[str, Any]:
    return {"step": run.step, "epoch": run.trainer.current_epoch}


def stamp() -> dict[str, Any]:
    return {"updated": _now()}


def ending(run: Run, error: BaseException | None) -> progress.Status:
    if isinstance(error, KeyboardInterrupt | SystemExit):  # Lightning turns SIGTERM into the latter
        return "interrupted"
    if error is not None:
        return "stopped" if isinstance(error, FindingError) else "crashed"
    is_early = run.trainer.should_stop and run.trainer.state.fn == "fit" and run.step < run.planned_steps
    return "stopped" if is_early else "finished"


def fingerprint(run: Run) -> int:
    """Tells these weights from others, so that a later test of the same model finds its report. It is no collective."""
    known = [compat.local(each) for each in run.module.parameters() if not torch.nn.parameter.is_lazy(each)]
    ends = [each for each in known[:FINGERPRINTED] + known[-FINGERPRINTED:] if is_dense(each)]
    return zlib.crc32(b"".join(weights.sample(each).float().cpu().numpy().tobytes() for each in ends))


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def _flattened(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Namespace | SimpleNamespace):
            value = vars(value)
        elif is_dataclass(value) and not isinstance(value, type):
            value = {each.name: getattr(value, each.name, None) for each in fields(value)}
        if isinstance(value, Mapping) and len(value) <= MOST_SETTINGS:
            yield from _flattened(value, f"{prefix}{key}.")
        elif not str(key).startswith("_"):
            yield f"{prefix}{key}", "(hidden)" if isinstance(value, str) and _SECRET.search(str(key)) else _shown(value)


def _shown(value: Any) -> Any:
    """A tensor, a model or a data set is given by its type alone."""
    if isinstance(value, str | PathLike | Enum | torch.dtype):
        return str(value)[:LONGEST_TEXT]
    if value is None or isinstance(value, Real):
        return value
    if isinstance(value, Sequence) and not isinstance(value, bytes) and len(value) <= LONGEST_LIST:
        return [*map(_shown, value)]
    return getattr(value, "__name__", type(value).__name__)
