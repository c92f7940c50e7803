"""The base of every callback in the package."""

import os
import time
from secrets import token_hex
from typing import Any

from lightning_hacks.core.findings import names_unknown_arguments
from lightning_hacks.core.record import Record
from lightning_hacks.engine import handover
from lightning_hacks.engine.hooks import Hooks
from lightning_hacks.engine.recorder import Recorder


class Observer(Hooks):
    """Joins its Trainer's recorder, which calls the `Hooks` that it overrides."""

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls):
            cls.__init__ = names_unknown_arguments(cls.__init__)  # type: ignore[method-assign]

    @names_unknown_arguments
    def __init__(self, dirpath: str | os.PathLike[str] | None = None) -> None:
        self.dirpath = None if dirpath is None else os.fspath(dirpath)
        # Named here, not in `setup`, so that spawned processes find the fit's folder again for a later test.
        self.run_name = f"{time.strftime('%Y%m%d-%H%M%S')}-{token_hex(2)}"
        self.reset()

    @property
    def report(self) -> Record:
        """What has been found in the run that this callback is part of, as `load_report` would give it."""
        self.record = handover.take(self.run_name) or self.record
        if self.record is None:
            raise AttributeError(f"{type(self).__name__} has no report yet: give it to a Trainer, and call fit.")
        return Record.from_dict(self.record.to_dict())

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "predict" and trainer.is_global_zero:
            handover.discard(self.run_name)
        Recorder.of(trainer).enlist(self)
