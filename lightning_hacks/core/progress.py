"""The `run` key of a report, in words."""

from collections.abc import Mapping
from typing import Any, Literal

Status = Literal["running", "finished", "stopped", "interrupted", "crashed"]
UNFINISHED = ("running", "interrupted", "crashed")
_WORDS = {"stopped": "stopped early"}


def describe(run: Mapping[str, Any]) -> str:
    """Such as "version_3: interrupted at step 120 of 940, in epoch 1". Empty if the run is not known."""
    if not run.get("status"):
        return ""
    words = f"{run.get('name') or 'run'}: {_WORDS.get(run['status'], run['status'])}"
    if (step := run.get("step")) is None:
        return f"{words}, with no training"
    planned = (run.get("plan") or {}).get("steps")
    words += f" at step {step:,}" + (f" of {planned:,}" if planned and planned > step else "")
    return words + (f", in epoch {run['epoch']:,}" if run.get("epoch") is not None else "")
