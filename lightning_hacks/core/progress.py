"""Read the `run` key of a report."""

import os
import platform
import zlib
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
    is_over = run["status"] == "finished"
    planned = None if is_over else (run.get("plan") or {}).get("steps")
    words += f" at step {step:,}" + (f" of {planned:,}" if planned and planned > step else "")
    if (epoch := run.get("epoch")) is None or run["status"] == "stopped":  # a stop closes its epoch, or does not
        return words
    return words + (f", after {epoch:,} epoch{'s' * (epoch != 1)}" if is_over and epoch else f", in epoch {epoch:,}")


def this_process() -> dict[str, int]:
    """The machine is told by a checksum, which keeps its name out of a report that gets shared."""
    place = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]  # containers can share a name, but not this
    return {"machine": zlib.crc32(f"{platform.node()} {place}".encode()), "pid": os.getpid()}


def was_killed(run: Mapping[str, Any]) -> bool:
    """Whether it says that it is running, in a process of this machine that is gone."""
    process = run.get("process") or {}
    if run.get("status") != "running" or process.get("machine") != this_process()["machine"] or os.name != "posix":
        return False
    try:
        os.kill(process["pid"], 0)  # sends no signal
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
