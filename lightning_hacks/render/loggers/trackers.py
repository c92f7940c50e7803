"""W&B and MLflow: numbers, a table of findings and the verdict. They are hosted, so they get no value of the data."""

import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any
from zlib import crc32

from lightning_hacks.core import coverage, progress
from lightning_hacks.core.record import Record
from lightning_hacks.render import terminal
from lightning_hacks.render.loggers import compat
from lightning_hacks.render.loggers.sink import Numbers

COLUMNS = ["severity", "code", "subject", "state", "caused_by", "step", "updated_at", "ended_at", "message", "fix"]
_IDENTITY = slice(COLUMNS.index("step"))  # the columns that change only with news or an ending
MLFLOW_NAME_BYTES = 250  # MLflow's limit on a metric's name, which its file store also uses as a file name
MLFLOW_TAG_CHARACTERS = 5000  # the limit of older MLflow servers on a tag's value
_MLFLOW_TABLES = "mlflow.loggedArtifacts"  # the tag that lists the artifacts to be shown as tables

Rows = list[list[Any]]


def table(record: Record) -> Rows:
    """A row of `COLUMNS` for each finding, with causes before their symptoms."""
    rows = []
    for each in (each for cause, effects in record.shareable().causes() for each in (cause, *effects)):
        state = "ended" if each.resolved_at is not None else "not checked again" if each.carried else "open"
        steps = [each.step, each.updated_at, each.resolved_at]
        row = [each.severity, each.code, each.subject, state, each.caused_by, *steps, each.message, each.fix]
        rows.append([terminal.text(cell).plain if isinstance(cell, str) else cell for cell in row])
    return rows


def verdict(record: Record) -> dict[str, str | int]:
    """Skips are only counted and a crash is only named, since the text of an exception can quote the data."""
    shared = record.shareable()
    severities = [each.severity for each in shared.findings if each.resolved_at is None]
    counts = {
        "errors": severities.count("error"),
        "warnings": severities.count("warning"),
        "notes": severities.count("info"),
        "ended": len(shared.findings) - len(severities),
        "passed": sum(check.status == "passed" for check in shared.checks),
        "skipped": len(coverage.missed(shared)),
    }
    tally = ", ".join(f"{name}: {count}" for name, count in counts.items())
    words = {
        "status": record.run.get("status"),
        "run": progress.describe(record.run),
        "tally": tally + (". Too few checks ran to clear this run." if coverage.is_thin(shared) else ""),
        "gaps": (shared.gaps or {}).get("summary"),
        "stopping": (record.sections.get("stopping") or {}).get("summary"),
    }
    entries: dict[str, str | int] = {
        **counts,
        **{name: terminal.text(each).plain for name, each in words.items() if each},
    }
    return {f"hacks/verdict/{name}": value for name, value in entries.items()}


class Tracker(Numbers, ABC):
    """Each upload of the table is a file, so during the run it is sent only when a finding comes, worsens or ends."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._rows: Rows | None = None

    def progress(self, record: Record, step: int) -> None:
        self._send(record, step, _IDENTITY)

    def summary(self, record: Record, step: int) -> None:
        self.grades = {}  # all are sent again, in case an outage took one
        self._send(record, step, slice(None))

    def _send(self, record: Record, step: int, compared: slice) -> None:
        super().progress(record, step)
        self.send_verdict({self.key(name): value for name, value in verdict(record).items()})
        rows = table(record)
        if self._rows is None or [row[compared] for row in rows] != [row[compared] for row in self._rows]:
            self.send_table(rows)
            self._rows = rows

    def key(self, tag: str) -> str:
        return compat.prefixed(self.logger, tag)

    @abstractmethod
    def send_verdict(self, entries: dict[str, str | int]) -> None: ...

    @abstractmethod
    def send_table(self, rows: Rows) -> None: ...


class WandB(Tracker):
    """Both of the user's axes stay as they are: no row is committed, and `trainer/global_step` is never written.

    Each commit would advance W&B's own step, and W&B drops whatever the user then logs at a lower one. So values
    wait for the user's next row, and each family of tags carries its own step.
    """

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._defined: set[str] = set()

    def name(self) -> str | None:
        """An offline run has no name unless it was given one."""
        return (self.logger.experiment.name or self.logger.experiment.id) if compat.has_run(self.logger) else None

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        row: dict[str, float] = {}
        for tag, value in values.items():
            key, axis = self.key(tag).replace("*", "_"), self.key(f"hacks/step/{tag.split('/')[1]}")
            self._define(axis, hidden=True)
            self._define(key, step_metric=axis)
            row |= {key: value, axis: step}
        self.logger.experiment.log(row, commit=False)

    def _define(self, key: str, **options: Any) -> None:
        if key not in self._defined:
            self.logger.experiment.define_metric(key, **options)
            self._defined.add(key)

    def send_verdict(self, entries: dict[str, str | int]) -> None:
        self.logger.experiment.summary.update(entries)

    def send_table(self, rows: Rows) -> None:
        """The summary has it at once, and the history from the user's next row."""
        import wandb

        entry = {self.key("hacks/findings_table"): wandb.Table(columns=[*COLUMNS], data=rows)}
        self.logger.experiment.log(entry, commit=False)
        self.logger.experiment.summary.update(entry)

    def page(self, html: str) -> None:
        import wandb

        artifact = wandb.Artifact(f"hacks-report-{self.logger.experiment.id}", type="hacks-report")
        with artifact.new_file("report.html", "w", encoding="utf-8") as file:
            file.write(html)
        self.logger.experiment.log_artifact(artifact)


class MLflow(Tracker):
    """Every request blocks the training loop, so numbers are held back, and go with the verdict in one batch."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._metrics: list[tuple[str, float, int, int]] = []

    def name(self) -> str | None:
        return (self._run().info.run_name or self.logger.run_id) if compat.has_run(self.logger) else None

    def key(self, tag: str) -> str:
        return mlflow_name(super().key(tag))

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        self._metrics += [(self.key(tag), value, now, step) for tag, value in values.items()]

    def send_verdict(self, entries: dict[str, str | int]) -> None:
        from mlflow.entities import Metric, RunTag

        metrics, self._metrics = [Metric(*each) for each in self._metrics], []
        tags = [RunTag(key, str(value)[:MLFLOW_TAG_CHARACTERS]) for key, value in entries.items()]
        self.logger.experiment.log_batch(self.logger.run_id, metrics=metrics, tags=tags)

    def send_table(self, rows: Rows) -> None:
        """In the format of `log_table`, which itself can only append."""
        client, run_id, path = self.logger.experiment, self.logger.run_id, self.key("hacks/findings.json")
        client.log_dict(run_id, {"columns": COLUMNS, "data": rows}, path)
        if self._rows is None:
            tables, entry = json.loads(self._run().data.tags.get(_MLFLOW_TABLES, "[]")), {"path": path, "type": "table"}
            if entry not in tables:
                client.set_tag(run_id, _MLFLOW_TABLES, json.dumps([*tables, entry]))

    def page(self, html: str) -> None:
        self.logger.experiment.log_text(self.logger.run_id, html, self.key("hacks/report.html"))

    def _run(self) -> Any:
        return self.logger.experiment.get_run(self.logger.run_id)


def mlflow_name(tag: str) -> str:
    """One name that MLflow refuses would lose its whole batch. A changed name ends in a checksum, to stay distinct."""
    parts = re.sub(r"[^\w/. -]", "_", tag).split("/")
    name = "/".join(part if part.strip(".") else "_" for part in parts)
    if name == tag and len(name.encode()) <= MLFLOW_NAME_BYTES:
        return name
    checksum = f"-{crc32(tag.encode(errors='replace')):08x}"
    return name.encode()[: MLFLOW_NAME_BYTES - len(checksum)].decode(errors="ignore") + checksum
