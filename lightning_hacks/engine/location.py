"""Which folder a run's report goes to, and whether a report that is there already is this run's."""

import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from lightning_hacks.core import files
from lightning_hacks.core.record import Record, load_report
from lightning_hacks.engine import run_facts
from lightning_hacks.engine.run import Run
from lightning_hacks.render import loggers


@dataclass
class Location:
    """What is known of that before the first step. A checkpoint may have come from anyone, so it names no new place."""

    dirpath: str | None = None
    name: str = ""
    """Given to the callbacks when they were made, so that spawned processes share it."""
    is_spawned: bool = False
    saved_id: str | None = None
    saved_folder: str = ""
    """The run and the folder that the loaded checkpoint names."""

    def for_fit(self, run: Run) -> str:
        root = _root(run)
        if (given := self._given(run)) is not None:
            return given
        earlier = _report_in(self.saved_folder) if os.path.dirname(self.saved_folder) == root else None
        return self.saved_folder if earlier and earlier.run.get("id") == self.saved_id else self._numbered(root)[-1]

    def for_evaluation(self, run: Run) -> tuple[str, Record | None]:
        """With the report in that folder, if it is of the fit that made this model."""
        given = self._given(run)
        *taken, free = self._numbered(_root(run)) if given is None else (given, given)
        if taken and (found := _report_in(taken[-1])) and found.run.get("step") is not None:
            is_child = self.is_spawned and found.run["id"].startswith(self.name)
            if is_child or found.run["id"] == self.saved_id or found.run.get("weights") == run_facts.fingerprint(run):
                return taken[-1], found
        return free, None

    def _given(self, run: Run) -> str | None:
        logged = None if self.dirpath else loggers.run_folder(run.trainer)
        return files.join(logged, "hacks") if logged else self.dirpath

    def _numbered(self, root: str) -> list[str]:
        """The folders of earlier runs of the same callbacks, and then the first free one."""
        folders = []
        for number in count():
            folders.append(files.join(root, f"{self.name}-{number}" if number else self.name))
            if not files.exists(files.join(folders[-1], "report.json")):
                break
        return folders


def address_file(name: str) -> str:
    """Where a spawned process tells its parent of the report."""
    return files.join(tempfile.gettempdir(), f"lightning-hacks-{name}")


def _root(run: Run) -> str:
    return files.join(os.fspath(run.trainer.default_root_dir), "hacks")


def _report_in(folder: str) -> Record | None:
    with suppress(ValueError, FileNotFoundError):
        return load_report(files.join(folder, "report.json"))
    return None
