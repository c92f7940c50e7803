"""Lightning hands no callback state back from a spawned process, so its parent is told of the report through a file."""

import json
import tempfile
from pathlib import Path

from lightning_hacks.core import files
from lightning_hacks.core.record import Record
from lightning_hacks.core.report_files import ReportFiles


def leave(name: str, folder: str, record: Record) -> None:
    """Other users can read that file, so it has the verdicts alone. They stand in for an unwritten report."""
    verdicts = record.shareable()
    verdicts.sections["run"] = {key: value for key, value in record.run.items() if key != "settings"}
    files.write(str(_path(name)), json.dumps({"folder": folder, "record": verdicts.to_dict()}))


def take(name: str) -> Record | None:
    if not _path(name).exists():
        return None
    left = json.loads(_path(name).read_text())
    discard(name)
    verdicts = Record.from_dict(left["record"])
    return ReportFiles(left["folder"]).adopt(lambda found: found.run.get("id") == verdicts.run.get("id")) or verdicts


def discard(name: str) -> None:
    _path(name).unlink(missing_ok=True)


def _path(name: str) -> Path:
    return Path(tempfile.gettempdir(), f"lightning-hacks-{name}")
