"""Where a run's record goes, and when: the terminal, the loggers, `report.json` and `report.html`."""

import math
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from lightning_hacks.core import files
from lightning_hacks.core.findings import Finding
from lightning_hacks.core.record import Record, load_report
from lightning_hacks.engine import distributed
from lightning_hacks.engine.run import STRICT, Run
from lightning_hacks.render import loggers, terminal

REFRESH = 60  # seconds between writes of report.json when there is no news


class Publisher:
    """Only rank 0 writes. A write that fails is mentioned once and never ends the run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.is_open = False
        self._fitting = self._complained = False
        self._dirpath: str | None = None
        self._run_name = self._resumed_folder = ""
        self._written_at = -math.inf
        self._layout: dict[str, Any] = {}

    def prepare(self, observers: Sequence[Any], *, fitting: bool) -> None:
        """A call of `fit`, `validate` or `test` is being set up."""
        dirpaths = sorted({os.path.normpath(each.dirpath): each.dirpath for each in observers if each.dirpath}.values())
        if len(dirpaths) > 1:
            raise ValueError(f"The callbacks of one Trainer share one report, so pass one dirpath, not {dirpaths}.")
        self._dirpath = dirpaths[0] if dirpaths else None
        self._run_name = observers[0].run_name if observers else self._run_name
        self._fitting, self.is_open = fitting, False

    def resume(self, folder: str, record: Record) -> None:
        """A checkpoint was loaded. Testing an earlier one must not take back what the rest of the fit found."""
        self._resumed_folder = folder
        if self._fitting or not self.run.folder:
            record.sections = self.run.record.sections
            self.run.record = record

    def open(self) -> None:
        """Settle the folder. All ranks call this, and end with rank 0's folder and record."""
        run, self.is_open = self.run, True
        if not run.folder:
            if run.trainer.is_global_zero:
                self._safely(self._claim_folder)
            run.folder, run.record = distributed.exchange((run.folder, run.record), run.trainer.strategy.root_device)[0]
        if self._fitting:
            run.record.sections.pop("crash", None)

    def update(self, news: list[Finding], describe: Callable[[], None]) -> None:
        run = self.run
        if news and (run.trainer.is_global_zero or run.alone):
            self._safely(terminal.show_findings, run.record, news)
            self._safely(loggers.log_findings, run.trainer, news)
        if run.trainer.is_global_zero and (news or time.monotonic() - self._written_at > REFRESH):
            describe()
            self._safely(self._write_json)
            self._safely(loggers.log_layout, run.trainer, run.record, self._layout)

    def close(self, describe: Callable[[], None]) -> None:
        run, self.is_open = self.run, False
        if run.trainer.is_global_zero:
            describe()
            written = self._safely(self._write_json) and self._safely(self._write_html)
            self._safely(loggers.log_summary, run.trainer, run.record, run.step)
            where = files.join(run.folder, "report.html") if written else None
            self._safely(terminal.show_summary, run.record, where)

    def leave_address(self, observers: Sequence[Any]) -> None:
        """Lightning hands no callback state back from a spawned process, so its parent is told through a file."""
        for observer in observers if self.run.trainer.is_global_zero and self.run.folder else ():
            if observer in self.run.trainer.callbacks:
                self._safely(files.write, address_file(observer.run_name), self.run.folder)

    def _claim_folder(self) -> None:
        """A fit moves another run's report aside. A later `validate` or `test` takes up the fit's and adds to it."""
        run = self.run
        fits_report = self._resumed_folder and not self._fitting and _has_report(self._resumed_folder)
        run.folder = self._dirpath or (self._resumed_folder if fits_report else self._default_folder())
        if not _has_report(run.folder):
            return
        if not self._fitting:
            try:
                run.record = load_report(run.folder)
                return
            except ValueError:
                pass  # not ours to add to, so it is kept as it is
        number = next(n for n in count(1) if not files.exists(files.join(run.folder, f"report-{n}.json")))
        for suffix in ("json", "html"):
            if files.exists(old := files.join(run.folder, f"report.{suffix}")):
                files.move(old, files.join(run.folder, f"report-{number}.{suffix}"))

    def _default_folder(self) -> str:
        if folder := loggers.run_folder(self.run.trainer):
            return files.join(folder, "hacks")
        root = files.join(os.fspath(self.run.trainer.default_root_dir), "hacks")
        if os.path.dirname(self._resumed_folder) == root:
            return self._resumed_folder
        first = files.join(root, self._run_name)
        taken = next(n for n in count() if not _has_report(f"{first}-{n}" if n else first))
        number = taken if self._fitting else max(taken - 1, 0)
        return f"{first}-{number}" if number else first

    def _write_json(self) -> None:
        self._written_at = time.monotonic()
        files.write(files.join(self.run.folder, "report.json"), self.run.record.to_json())

    def _write_html(self) -> None:
        from lightning_hacks.render.html import page

        files.write(files.join(self.run.folder, "report.html"), page(self.run.record))

    def _safely(self, write: Callable[..., None], *args: Any) -> bool:
        try:
            write(*args)
        except Exception as error:
            if os.environ.get(STRICT) == "1" and not isinstance(error, OSError):
                raise
            if not self._complained:
                self._complained = True
                terminal.say(f"lightning_hacks could not write its output, and training goes on: {error!r}")
            return False
        return True


def address_file(run_name: str) -> str:
    return files.join(tempfile.gettempdir(), f"lightning-hacks-{run_name}")


def _has_report(folder: str) -> bool:
    return files.exists(files.join(folder, "report.json"))
