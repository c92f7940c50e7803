"""How a callback ends a run that has failed."""

from typing import NoReturn

from lightning_hacks.callbacks.recorder import Recorder
from lightning_hacks.findings import FindingError
from lightning_hacks.run import Run


def fail(run: Run, message: str) -> NoReturn:
    """All ranks call this. It closes the report first, since Lightning calls `on_exception` in no spawned rank."""
    error = FindingError(message)
    Recorder.of(run.trainer).on_exception(run.trainer, run.module, error)
    raise error
