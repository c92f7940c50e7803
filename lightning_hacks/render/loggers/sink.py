"""What one logger is sent during one call of `fit`, `validate` or `test`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from lightning_hacks.core.findings import Finding
from lightning_hacks.core.record import Record

_LIGHTNING = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
_GRADES = {"error": 2.0, "warning": 1.0, "info": 0.0}


class Sink:
    """A logger that takes nothing. Subclasses override what theirs can show."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger

    def name(self) -> str | None:
        """What the logger calls this run."""
        return None

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        """Values tagged `hacks/...`."""

    def finding(self, finding: Finding, step: int) -> None:
        """A finding that is news."""

    def views(self, views: Sequence[Mapping[str, Any]], step: int) -> None:
        """Samples of the data."""

    def progress(self, record: Record, step: int) -> None:
        """The record so far: after news, and otherwise about once a minute."""

    def summary(self, record: Record, step: int) -> None:
        """The record at the end, which is the last thing sent."""
        self.progress(record, step)

    def page(self, html: str) -> None:
        """`report.html`, if the user asked for it to be uploaded."""


class Local(Sink):
    """A logger that keeps a folder for each run."""

    def name(self) -> str:
        return "/".join(PurePath(self.logger.log_dir).parts[-2:])


class Numbers(Sink):
    """Any logger with `log_metrics`. `hacks/findings/CODE` is 2 for an open error, 1 for a warning, and otherwise 0."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self.grades: dict[str, float] = {}

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        """Go past a user's override of one of Lightning's loggers, since it may expect only the keys of `self.log`."""
        for base in type(self.logger).__mro__:
            concrete = base.__module__.startswith(_LIGHTNING) and base.__name__ not in ("Logger", "DummyLogger")
            if concrete and "log_metrics" in vars(base):
                vars(base)["log_metrics"](self.logger, dict(values), step)
                return
        self.logger.log_metrics(dict(values), step)

    def finding(self, finding: Finding, step: int) -> None:
        self._grade({tag: max(grade, self.grades.get(tag, 0)) for tag, grade in _grades([finding]).items()}, step)

    def progress(self, record: Record, step: int) -> None:
        self._grade(_grades(record.findings), step)

    def _grade(self, grades: Mapping[str, float], step: int) -> None:
        if changed := {tag: grade for tag, grade in grades.items() if grade != self.grades.get(tag)}:
            self.grades |= changed
            self.scalars(changed, step)


def _grades(findings: Iterable[Finding]) -> dict[str, float]:
    """A code with several subjects has the grade of the worst one that is open."""
    grades: dict[str, float] = {}
    for each in findings:
        tag = f"hacks/findings/{each.code}"
        grades[tag] = max(grades.get(tag, 0.0), _GRADES[each.severity] if each.resolved_at is None else 0.0)
    return grades
