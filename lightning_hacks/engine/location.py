"""Which folder a run's report goes to, and whether a report that is there already is this run's."""

import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from lightning_hacks.core import files
from lightning_hacks.core.record import Record, load_report
from lightning_hacks.core.report_files import ReportFiles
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

    def for_evaluation(self, run: Run) -> tuple[ReportFiles, Record | None]:
        """With the report of the fit that made this model, if that is in the folder and has ended."""
        given, weights = self._given(run), run_facts.fingerprint(run)
        *taken, free = self._numbered(_root(run)) if given is None else (given, given)

        def is_its_fit(found: Record) -> bool:
            facts = found.run
            if facts.get("step") is None or facts["status"] == "running":
                return False
            if self.saved_id:
                return facts["id"] == self.saved_id
            return facts.get("weights") == weights or (self.is_spawned and facts["id"].startswith(self.name))

        for report in map(ReportFiles, taken[-1:]):
            if found := report.adopt(is_its_fit):
                return report, found
        return ReportFiles(free), None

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


def is_live(folder: str) -> bool:
    """Whether a run is still writing the report there."""
    return bool((found := _report_in(folder)) and found.run.get("status") == "running")


def _root(run: Run) -> str:
    return files.join(os.fspath(run.trainer.default_root_dir), "hacks")


def _report_in(folder: str) -> Record | None:
    with suppress(ValueError, FileNotFoundError):
        return load_report(files.join(folder, "report.json"))
    return None
